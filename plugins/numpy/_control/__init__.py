"""Python's control flow in a traced function.

`_rewriting/` turns each `if`, `for` and `while` into a call of `_statements.py`, with its bodies as
functions. If the test is known, Python runs as it would have. If not, `_branches.py` or `_loops.py`
traces the bodies into a region of the graph, which carries all that they change: `_state/` finds
that, and merges it.
"""
