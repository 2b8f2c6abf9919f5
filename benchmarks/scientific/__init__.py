"""Ordinary NumPy programs, written as their fields write them and not for any compiler.

`PROGRAMS` holds each by its name, with its arguments at two sizes.
"""

from . import (  # noqa: F401  (each adds its programs to the table)
    flows,
    images,
    integers,
    matrices,
    particles,
    paths,
    samples,
    signals,
)
from .agreement import agreement
from .table import PROGRAMS, SIZES, STYLE_TITLES, Program, program_feeds

__all__ = ["PROGRAMS", "SIZES", "STYLE_TITLES", "Program", "agreement", "program_feeds"]
