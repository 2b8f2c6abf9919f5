"""Questions about Python itself: its frames, its bytecode, and who wrote a module or an object.

Nothing here knows of tracers or of IR. `_origins.py` decides how far a trace can trust what it
reaches, `_frames.py` finds the user's line and handlers, `_bytecode.py` reads code, and
`_rewriting.py` adds hooks to it.
"""
