"""The `treadle` command."""

from treadle.cli._main import main

__all__ = ["main"]
