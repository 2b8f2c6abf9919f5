"""What happens when traced code calls a NumPy function, or indexes a traced array.

Start at `_numpy_trace.py`, the `Trace` to which the tracers hand each operation. `_calls.py` picks
a converter, `_indexing.py` reads and writes, and `_numpy_errors.py` raises NumPy's errors.
"""
