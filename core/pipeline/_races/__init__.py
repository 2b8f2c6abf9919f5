"""The race checker. It shares no reasoning with the pass that inserts barriers."""
