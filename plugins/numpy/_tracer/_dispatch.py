"""Apply a NumPy function to stand-ins: by its converter, or by NumPy if the operands are known."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle._errors import InputError, UnsupportedError
from treadle.ir import Value
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._nesting import leaves_of, map_leaves
from treadle.plugins.numpy._tracer import _indexing
from treadle.plugins.numpy._tracer._aliases import lendable
from treadle.plugins.numpy._tracer._foreign import unwrapped
from treadle.plugins.numpy._tracer._memory import READ_ONLY, Doubt, Memory, Order
from treadle.plugins.numpy._tracer._numbers import from_index
from treadle.plugins.numpy._tracer._selection import Selection, apply_to_selections, masked_operands
from treadle.plugins.numpy._tracer._series import apply_function, apply_ufunc, has_series
from treadle.plugins.numpy._tracer._trace import Owner, StandIn, Trace, owner_of
from treadle.plugins.numpy._tracer._traced import SMALL, TracedArray, lift
from treadle.plugins.numpy._tracer._watching import watched
from treadle.runtime._memory._overlap import overlaps_itself


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_READ_ONLY_VIEWS = _names(
    "broadcast_to diagonal linalg.diagonal diag lib.stride_tricks.sliding_window_view"
)
_PERMUTING_VIEWS = (_READ_ONLY_VIEWS - {"broadcast_to"}) | _names(
    "transpose swapaxes moveaxis rollaxis matrix_transpose linalg.matrix_transpose rot90 einsum"
)
_VIEWS = _PERMUTING_VIEWS | _names(
    "reshape ravel squeeze expand_dims flip fliplr flipud atleast_1d atleast_2d atleast_3d real"
    " broadcast_to broadcast_arrays split array_split hsplit vsplit dsplit unstack"
)
# Their results are in row-major order if their operands are, as a ufunc's are.
_KEEP_ORDER = _names(
    "all any amax amin argmax argmin around astype clip concatenate copy cumprod cumsum diff dot"
    " empty_like full_like hstack max mean min ones_like outer pad prod repeat roll round stack std"
    " sum take tile var vstack where zeros_like"
)
# At rank 0 most functions give a scalar. These give what they got, and these give an array.
_KEEP_KIND = _names("astype imag moveaxis reshape squeeze transpose")
_GIVE_ARRAYS = _names(
    "broadcast_arrays broadcast_to copy empty_like expand_dims full_like isin linalg.tensordot"
    " lib.stride_tricks.sliding_window_view ones_like pad roll select tensordot tile where"
    " zeros_like"
)
_ACCUMULATING = (np.add, np.multiply, np.logaddexp)
_NO_VALUE = vars(np)["_NoValue"]  # the default that NumPy's own wrappers pass on
_signature = functools.lru_cache(maxsize=1024)(inspect.signature)
Keywords = Mapping[str, Any]


def _name(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}".removeprefix("numpy.")


def has_converter(trace: Trace, function: Any) -> bool:
    return _name(function) in trace._converters or _name(function) in _indexing.WRITERS


def call_function(trace: Trace, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    args, kwargs = map_leaves(unwrapped, (tuple(args), dict(kwargs)))
    if has_series(args, kwargs):
        return apply_function(function, args, kwargs)
    build = functools.partial(_call_function, trace, function, args, kwargs)
    return watched(trace, _name(function), function, args, kwargs, build)


def _call_function(trace: Trace, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    if (name := _name(function)) in _indexing.WRITERS:
        return call_bound(name, _indexing.WRITERS[name], args, kwargs)
    if args and type(args[0]) is Selection and name in ("sum", "mean", "any", "all"):
        return getattr(args[0], name)(*args[1:], **kwargs)
    if name == "where" and len(args) == 1:
        name, function = "nonzero", np.nonzero
    kwargs = {key: value for key, value in kwargs.items() if value is not _NO_VALUE}
    if name == "astype" and not kwargs.pop("copy", True) and args[1:] == (args[0].dtype,):
        return args[0]
    if name == "linalg.matrix_power" and type(n := (*args, kwargs.get("n"))[1]) is int and n == 1:
        return args[0]  # NumPy makes no copy
    out = kwargs.pop("out", None)
    return _call_into(trace, name, function, args, kwargs, out)


def call_ufunc(trace: Trace, ufunc: np.ufunc, method: str, args: Any, kwargs: Any) -> Any:
    args = tuple(map(unwrapped, args))
    if has_series(args, kwargs):
        return apply_ufunc(ufunc, method, args, kwargs)
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    # `scalar += 1` arrives as a write, which NumPy could not make.
    rebinds = any(getattr(out, "_scalar", False) for out in kwargs.get("out", ()))
    build = functools.partial(_call_ufunc, trace, ufunc, method, args, dict(kwargs))
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    return watched(trace, name, function, args, {} if rebinds else kwargs, build)


def _call_ufunc(trace: Trace, ufunc: np.ufunc, method: str, args: Any, kwargs: Any) -> Any:
    if method == "at":
        return _indexing.apply_at(ufunc, *args)
    if any(isinstance(arg, Selection) for arg in (*args, *kwargs.get("out", ()))):
        return apply_to_selections(ufunc, method, args, kwargs)
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    outs = kwargs.pop("out", None)
    where = kwargs.pop("where", True) if method == "__call__" and outs else True
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    if outs and method in ("reduce", "accumulate") and ufunc in _ACCUMULATING:
        return _call_into(trace, name, function, args, kwargs, outs[0])
    result = _call(trace, name, function, masked_operands(trace, ufunc, args, where), kwargs)
    if outs is None:
        return result
    casting = kwargs.get("casting", "same_kind")
    if len(outs) > 1:
        return tuple(_deliver(*pair, where, casting) for pair in zip(result, outs, strict=True))
    return _deliver(result, outs[0], where, casting)


def _call_into(
    trace: Trace, name: str, function: Any, args: Sequence[Any], kwargs: Keywords, out: Any
) -> Any:
    """A function that takes a dtype, and is given none, computes in that of a wider `out`."""
    result = _call(trace, name, function, args, kwargs)
    if not isinstance(out, TracedArray) or name not in trace._converters:
        return _deliver(result, out)
    if out.ndim != np.ndim(result):
        raise InputError(f"'out' has rank {out.ndim}, and the result of {name} {np.ndim(result)}")
    narrow, signature = trace.dtype(result), _signature(trace._converters[name])
    is_wider = np.can_cast(narrow, out.dtype) or (out.dtype.kind == "f" != np.dtype(narrow).kind)
    if is_wider and narrow != out.dtype and "dtype" in signature.parameters:
        bound = signature.bind_partial(trace, *args)
        if "dtype" not in bound.arguments and kwargs.get("dtype") is None:
            wide = np.result_type(narrow, out.dtype)
            result = _call(trace, name, function, args, {**kwargs, "dtype": wide})
    return _deliver(result, out)


def _deliver(result: Any, out: Any, where: Any = True, casting: str = "same_kind") -> Any:
    # `scalar += 1` arrives as a write, and only rebinds the name.
    if out is None or (isinstance(out, TracedArray) and out._scalar):
        return result
    if np.ndim(result) > np.ndim(out):  # an assignment would drop leading axes of extent 1
        raise InputError(f"a result of rank {np.ndim(result)} does not fit rank {np.ndim(out)}")
    _indexing.copy_to(out, result, casting, where)
    return out


def call_bound(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Keywords
) -> Any:
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(
            f"NumPy's {name!r} cannot be compiled so: {error}. Leave that argument out, or compute"
            " this part outside the function."
        ) from None
    return function(*args, **kwargs)


def _call(trace: Trace, name: str, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    given = (tuple(args), dict(kwargs))
    stand_ins = [leaf for leaf in leaves_of(given) if isinstance(leaf, StandIn)]
    if name not in _VIEWS and stand_ins and all(map(_is_small_constant, stand_ins)):
        return call_on_host(trace, function, *given)
    try:
        return call(trace, name, *args, **kwargs)
    except UnsupportedError:
        known = [leaf._is_known() for leaf in stand_ins]
        follows_layout = name in ("ravel", "reshape") and any(
            isinstance(leaf, str) and leaf in "KA" for leaf in leaves_of(given)
        )
        if not any(known) or follows_layout:
            raise
        if name not in trace._converters and not all(known):
            raise
    # The converter may need the contents of an operand, such as the widths of a padding.
    first = 1 if name in _VIEWS or all(known) else 0
    rest, kwargs = map_leaves(
        lambda a: a._now() if _is_known(a) else a, (given[0][first:], given[1])
    )
    try:
        return call(trace, name, *args[:first], *rest, **kwargs)
    except UnsupportedError:
        if not all(known):
            raise
    return call_on_host(trace, function, *given)


def _is_known(leaf: object) -> bool:
    return isinstance(leaf, StandIn) and leaf._is_known()


def _is_small_constant(leaf: StandIn) -> bool:
    return (
        isinstance(leaf, TracedArray)
        and leaf._memory.root.constant is not None
        and isinstance(size := leaf._memory._value.type.size, int)
        and size <= SMALL
    )


def call_on_host(trace: Trace, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """Run a function now, on the contents of the stand-ins, and trace on from its results."""
    if function is np.shares_memory or function is np.may_share_memory:  # it would get copies
        raise UnsupportedError(_advice.no_converter(function.__name__))
    lent: list[tuple[TracedArray, Any, bytes]] = []
    by_layout = function is np.asfortranarray or function is np.require  # a view, or else a copy
    made: list[tuple[Memory, Owner, object]] = []

    def contents(leaf: Any) -> Any:
        if not isinstance(leaf, StandIn):
            return leaf
        if isinstance(now := leaf._now(), np.ndarray):
            lent.append((leaf, now := lendable(now), now.tobytes()))  # type: ignore[arg-type]
        return now

    def traced(leaf: Any) -> Any:
        for operand, array, _ in lent:
            if leaf is array:
                return operand
        result = lift(trace, leaf)
        if result is not leaf:
            made.append((result._memory, owner_of(leaf), leaf.__array_interface__))
            if overlaps_itself(leaf) or not leaf.flags.writeable:
                result._memory.refusal = READ_ONLY
        for operand, array, _ in lent:
            if result is not leaf and (by_layout or np.may_share_memory(leaf, array)):
                result._memory.refusal = operand._memory.root.refusal = (
                    f"a write could not show through the view that {function.__name__} made."
                    " Call it on a copy, and copy its result."
                )
        return result

    args, kwargs = map_leaves(contents, (tuple(args), dict(kwargs)))
    result = function(*args, **kwargs)
    for operand, array, before in lent:
        if array.tobytes() != before:
            operand[...] = array
        trace._aliases.lent(array, operand._memory)
    result = map_leaves(traced, result)
    for memory, owner, layout in made:
        if owner() is not None:  # something else holds the array, and would miss a write
            trace._aliases.borrowed(memory, layout, owner())
            memory.refusal = memory.refusal or (
                f"a write could not reach the array that {function.__name__} returned, which is"
                " also held elsewhere. Write to a copy of it."
            )
    return result


def call(trace: Trace, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Apply the converter for a NumPy function."""
    result = call_bound(name, trace._converter(name), (trace, *args), kwargs)
    if name in ("reshape", "ravel") and _is_column_major(name, args, kwargs):
        # Whether NumPy makes a view or a copy is known only for row-major order.
        shape = [[from_index(trace, n) for n in result.shape[::-1]]] * (name == "reshape")
        return call(trace, name, args[0].T, *shape).T
    operands = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, TracedArray)]
    if name in _KEEP_KIND:
        scalar = any(getattr(given, "_scalar", False) for given in args[:1] or operands)
    elif name.endswith(("median", "quantile", "percentile")):
        scalar = not kwargs.get("keepdims")
    else:
        scalar = name not in _GIVE_ARRAYS

    def wrap(value: Any, candidates: Sequence[TracedArray]) -> Any:
        if isinstance(value, TracedArray) and value._scalar and not scalar:
            value = value._value
        if not isinstance(value, Value):
            return value
        if name in _VIEWS and (value.shape or not scalar) and kwargs.get("copy") is not True:
            for operand in candidates:
                if not operand._scalar and (memory := _view(name, operand._memory, value)):
                    return TracedArray(trace, memory)
        return TracedArray(trace, Memory(value, _order(name, operands, value)), scalar)

    if not isinstance(result, tuple | list):
        return wrap(result, operands[:1])
    paired = name.startswith(("atleast", "broadcast")) and len(args) == len(result)
    parts = [
        wrap(
            part,
            [a for a in args[k : k + 1] if isinstance(a, TracedArray)] if paired else operands[:1],
        )
        for k, part in enumerate(result)
    ]
    return getattr(type(result), "_make", type(result))(parts)


def _is_column_major(name: str, args: Sequence[Any], kwargs: Keywords) -> bool:
    given = [*args[1 + (name == "reshape") :], kwargs.get("order")]
    return bool(args) and isinstance(args[0], TracedArray) and "F" in given


def _view(name: str, source: Memory, value: Value) -> Memory | None:
    before, after = ([e for e in shape if e != 1] for shape in (source.shape, value.shape))
    doubt: Doubt = None
    if name == "ravel":
        doubt = "ravel"
    elif name == "reshape" and len(before) > 1 and before != after:
        doubt = "reshape"
    memory = source.view(value, permutes=name in _PERMUTING_VIEWS, doubt=doubt)
    repeats = name == "broadcast_arrays" and len(after) > len(before)
    if memory and (name in _READ_ONLY_VIEWS or repeats):
        memory.refusal = READ_ONLY
    return memory


def _order(name: str, operands: Sequence[TracedArray], result: Value) -> Order:
    if len(result.shape) < 2 or (name in ("matmul", "dot") and len(result.shape) == 2):
        return frozenset()
    if name not in _KEEP_ORDER and not isinstance(vars(np).get(name.split(".")[0]), np.ufunc):
        return None
    orders = [operand._memory.order for operand in operands if operand.ndim > 1]
    return None if None in orders else frozenset().union(*(order or () for order in orders))
