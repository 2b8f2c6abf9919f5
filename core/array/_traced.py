"""The stand-in for an array: NumPy's operators, methods and functions on it build graph IR."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from treadle import ops
from treadle._errors import InputError, UnsupportedError
from treadle.array._trace import StandIn, Trace, from_index
from treadle.ir import DType, Value, View, specialise

_METHODS = frozenset(
    "all any argmax argmin astype clip copy cumprod cumsum dot max mean min prod ravel squeeze std"
    " sum swapaxes take var".split()
)
_KEEP_KIND = ("astype", "copy", "reshape", "squeeze", "transpose")
_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


class TracedArray(StandIn, NDArrayOperatorsMixin):
    """`_shared` says that NumPy could have another name for this memory, and `_scalar` that it
    would have an immutable scalar here and not an array of rank 0."""

    def __init__(
        self, trace: Trace, value: Value, shared: bool = False, scalar: bool = False
    ) -> None:
        self._trace, self._value, self._shared = trace, value, shared
        self._scalar = scalar and not value.shape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self._scalar else np.ndarray

    def _promotes_as(self) -> Any:
        return self.dtype

    def _as_value(self, dtype: DType) -> Value:
        return ops.cast(self._value, dtype)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype.numpy

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(from_index(self._trace, extent) for extent in self._value.shape)

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> Any:
        return from_index(self._trace, self._value.type.size)

    @property
    def T(self) -> Any:  # noqa: N802
        return self.transpose()

    @property
    def mT(self) -> Any:  # noqa: N802
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return call(self._trace, "reshape", self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return call(self._trace, "transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        if order != "C":
            raise UnsupportedError(f"flatten in order {order!r} cannot be compiled")
        return TracedArray(self._trace, ops.reshape(self._value, [-1]))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(call, self._trace, name, self)
        if name in ("item", "tolist"):
            self._unknown()
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise UnsupportedError(f"the array attribute {name!r} cannot be compiled")
        raise AttributeError(f"an array has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<traced {self._value.type}>"

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("an array of rank 0 has no length")
        return specialise(self._value.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return call(self._trace, "getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise UnsupportedError("assigning to part of an array cannot be compiled; use np.where")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "a traced array cannot become a NumPy array. Use it as it is, np.stack in place of"
            " np.array, and np.take on a table that is an argument in place of indexing."
        )

    def _unknown(self) -> NoReturn:
        raise UnsupportedError(
            "the contents of an array are not known while tracing, so Python cannot branch on"
            " them or convert them. Use np.where."
        )

    __bool__ = __int__ = __float__ = __index__ = _unknown


def call(trace: Trace, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Apply the converter for a NumPy function."""
    converter = trace._converter(name)
    try:
        _signature(converter).bind(trace, *args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"NumPy's {name!r} cannot be compiled so: {error}") from None
    result = converter(trace, *args, **kwargs)
    operands = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, TracedArray)]

    def wrap(value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        bases = [value]
        while isinstance(bases[-1].node, View):
            bases.append(bases[-1].node.source)
        aliased = [operand for operand in operands if operand._value in bases and name != "copy"]
        for operand in aliased:
            operand._shared = True
        if name in _KEEP_KIND:
            scalar = any(operand._scalar for operand in operands)
        else:
            scalar = not name.endswith(("_like", "where", "broadcast_to"))
        return TracedArray(trace, value, shared=bool(aliased), scalar=scalar)

    return type(result)(map(wrap, result)) if isinstance(result, tuple | list) else wrap(result)


def call_ufunc(trace: Trace, ufunc: np.ufunc, method: str, args: Any, kwargs: Any) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    (out,) = kwargs.pop("out", [None])[:1]
    result = call(trace, name, *args, **kwargs)
    if out is None:
        return result
    if not isinstance(out, TracedArray) or out._shared:
        raise UnsupportedError(
            "writing in place to an argument, a view or a NumPy array cannot be compiled."
            " Write 'x = x + y' in place of 'x += y'."
        )
    if out._scalar:
        return result
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise InputError(f"cannot write a result of dtype {result.dtype} to {out.dtype}")
    out._value = ops.broadcast_to(trace.value(result, out.dtype), out._value.shape)
    return out
