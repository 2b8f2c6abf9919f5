"""Dependence analysis: what each trip of a loop needs from the trips before it.

`classify(loop)` in `_carried.py` is the entry. `_flow.py` looks through the regions of the body,
`_accumulators.py` finds reductions, and `_solver.py` decides whether two accesses can meet.
"""
