# No passes: the graph as its front end gave it, one kernel for each op.
version: 1
passes: []
