"""What a traced function reaches beside its arguments: globals, closures, modules and objects.

Start at `_wrapping.py`, which chooses a wrapper for each captured value and guards on it. The
wrappers are in `_proxies.py`, `_modules.py` and `_substitutes.py`. `_effects.py` passes on
what the function changes, and `_unfollowed.py` checks what has no wrapper.
"""
