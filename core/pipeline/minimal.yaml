# No optimisation: one kernel for each op, as the front end gave it.
version: 1
passes: [treadle/barriers]
