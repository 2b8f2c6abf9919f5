"""The tracers, which take the place of arrays and numbers while a function is traced.

Start at `_base.py`, which defines `Trace` and `Tracer`. `_array.py` has the tracer for an array,
and `_memory.py` turns its views and writes into graph IR, which has no mutation. A trace is reused
while its `_guard.py` holds, and `_runtime_checks.py` covers what only a run can find out.
"""
