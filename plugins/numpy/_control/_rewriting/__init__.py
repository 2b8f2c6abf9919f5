"""Rewrite a function from its source, so that its control flow asks the tracer."""
