"""Follow the Python state that a traced function reads and changes, and guard it."""
