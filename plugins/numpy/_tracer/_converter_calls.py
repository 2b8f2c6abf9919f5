"""Apply a converter, and give its results what NumPy's would have: views, layouts and scalars."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import UnsupportedError
from treadle.ir import Value
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._nesting import leaves_of
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._memory import ROW_MAJOR, MayCopy, Memory, Order
from treadle.plugins.numpy._tracer._sizes import from_index
from treadle.plugins.numpy._tracer._writes import READ_ONLY

_READ_ONLY_VIEWS = frozenset(
    "broadcast_to diagonal linalg.diagonal diag lib.stride_tricks.sliding_window_view".split()
)
_PERMUTING_VIEWS = (_READ_ONLY_VIEWS - {"broadcast_to"}) | frozenset(
    "transpose swapaxes moveaxis rollaxis matrix_transpose linalg.matrix_transpose rot90"
    " einsum".split()
)
VIEWS = _PERMUTING_VIEWS | frozenset(
    "reshape ravel squeeze expand_dims flip fliplr flipud atleast_1d atleast_2d atleast_3d real"
    " broadcast_to broadcast_arrays split array_split hsplit vsplit dsplit unstack".split()
)
# Their results are in row-major order if their operands are, as a ufunc's are.
_KEEP_ORDER = frozenset(
    "all any amax amin argmax argmin around astype clip concatenate copy cumprod cumsum diff dot"
    " empty_like full_like hstack max mean min ones_like outer pad prod repeat roll round stack std"
    " sum take tile var vstack where zeros_like".split()
)
# At rank 0 most functions give a scalar. These give what they got, and these give an array.
_KEEP_KIND = frozenset("astype imag moveaxis reshape squeeze transpose".split())
_GIVE_ARRAYS = frozenset(
    "broadcast_arrays broadcast_to copy empty_like expand_dims full_like isin linalg.tensordot"
    " lib.stride_tricks.sliding_window_view ones_like pad roll select tensordot tile where"
    " zeros_like".split()
)
signature_of = functools.lru_cache(maxsize=1024)(inspect.signature)
Keywords = Mapping[str, Any]


def call_bound(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Keywords
) -> Any:
    try:
        signature_of(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(
            f"NumPy's {name!r} cannot be compiled so: {error}. Leave that argument out, or compute"
            " this part outside the function."
        ) from None
    return function(*args, **kwargs)


def call(trace: Trace, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Apply the converter for a NumPy function."""
    if name not in trace._converters:
        raise UnsupportedError(_advice.no_converter(name))
    result = call_bound(name, trace._converters[name], (trace, *args), kwargs)
    if name in ("reshape", "ravel") and _is_column_major(name, args, kwargs):
        # Whether NumPy makes a view or a copy is known only for row-major order.
        if name == "ravel":
            return call(trace, name, args[0].T).T
        return call(trace, name, args[0].T, [from_index(trace, n) for n in result.shape[::-1]]).T
    operands = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, TracedArray)]
    if name in _KEEP_KIND:
        scalar = any(getattr(given, "_scalar", False) for given in args[:1] or operands)
    elif name.endswith(("median", "quantile", "percentile")):
        scalar = not kwargs.get("keepdims")
    else:
        scalar = name not in _GIVE_ARRAYS

    def wrap(value: Any, source: Any) -> Any:
        """`source` is the operand of which the result may be a view."""
        if isinstance(value, TracedArray) and value._scalar and not scalar:
            value = value._value
        if not isinstance(value, Value):
            return value
        may_be_view = (
            name in VIEWS and (value.shape or not scalar) and kwargs.get("copy") is not True
        )
        has_memory = may_be_view and isinstance(source, TracedArray) and not source._scalar
        if has_memory and (memory := _view(name, source._memory, value)):
            return TracedArray(trace, memory)
        refusal = READ_ONLY if name == "broadcast_to" else None
        memory = Memory(value, _order(name, operands, value), refusal=refusal)
        return TracedArray(trace, memory, scalar)

    first = operands[0] if operands else None
    if not isinstance(result, tuple | list):
        return wrap(result, first)
    is_one_for_each = name.startswith(("atleast", "broadcast")) and len(args) == len(result)
    parts = [wrap(part, args[k] if is_one_for_each else first) for k, part in enumerate(result)]
    return getattr(type(result), "_make", type(result))(parts)


def _is_column_major(name: str, args: Sequence[Any], kwargs: Keywords) -> bool:
    options = args[2:] if name == "reshape" else args[1:]
    given = [*options, kwargs.get("order")]
    return bool(args) and isinstance(args[0], TracedArray) and "F" in given


def _view(name: str, source: Memory, value: Value) -> Memory | None:
    before, after = ([e for e in shape if e != 1] for shape in (source.shape, value.shape))
    may_copy: MayCopy = None
    if name == "ravel":
        may_copy = "ravel"
    elif name == "reshape" and len(before) > 1 and before != after:
        may_copy = "reshape"
    memory = source.view(value, permutes=name in _PERMUTING_VIEWS, may_copy=may_copy)
    repeats = name == "broadcast_arrays" and len(after) > len(before)
    if memory and (name in _READ_ONLY_VIEWS or repeats):
        memory.refusal = READ_ONLY
    return memory


def _order(name: str, operands: Sequence[TracedArray], result: Value) -> Order:
    if len(result.shape) < 2 or (name in ("matmul", "dot") and len(result.shape) == 2):
        return ROW_MAJOR
    if name not in _KEEP_ORDER and not isinstance(vars(np).get(name.split(".")[0]), np.ufunc):
        return None
    orders = [operand._memory.order for operand in operands if operand.ndim > 1]
    return None if None in orders else frozenset().union(*(order or () for order in orders))
