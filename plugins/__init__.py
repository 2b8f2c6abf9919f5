"""The built-in plugins. Only `cfamily` is a public library; reach the rest by name."""
