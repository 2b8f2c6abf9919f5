"""The NumPy front end."""

from treadle.array._jit import Function
from treadle.array._trace import Trace

__all__ = ["Function", "Trace"]
