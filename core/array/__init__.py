"""The NumPy front end."""

from treadle.array._jit import Function, jit
from treadle.array._trace import Trace

__all__ = ["Function", "Trace", "jit"]
