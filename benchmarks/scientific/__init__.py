"""Ordinary NumPy programs, written as their fields write them and not for any compiler.

program = PROGRAMS["cholesky"]
program.function(*program.arguments("large"))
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
from .table import PROGRAMS, SIZES, Program

__all__ = ["PROGRAMS", "SIZES", "Program"]
