"""Spell torch's ops in simpler ones, before the converters see them."""
