"""The public types of the NumPy front end, which is the plugin `numpy`."""

import typing

from treadle import _lazy

if typing.TYPE_CHECKING:
    from .plugins.numpy._jit import Function
    from .plugins.numpy._tracer._base import Trace
else:
    __getattr__ = _lazy.lazy_names(
        __name__,
        {"Function": "treadle.plugins.numpy._jit", "Trace": "treadle.plugins.numpy._tracer._base"},
    )

__all__ = ["Function", "Trace"]
