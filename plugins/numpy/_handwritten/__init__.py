"""Ops, reducers and kernels that users write in IR and call from NumPy code.

Start at `_custom.py`, which has the public functions. The other files refuse Python that would
silently mean something else in a kernel: `_comparisons.py` an `if` on an index, `_blocks.py` a
variable that a `when` or a `loop` changes, and `_early_exits.py` a `return` from inside one.
`_host_call.py` stands apart: it lets NumPy code call a function that cannot be traced.
"""
