"""`treadle.host_call`: any Python function as a host call, with result types from a trial call."""

import functools
import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle import InputError, UnsupportedError
from treadle.ir import (
    Array,
    DType,
    Failure,
    HostFunction,
    Index,
    TensorType,
    Value,
    check_error,
    is_run_time,
    specialise,
)
from treadle.plugins.numpy._dispatch._numpy_errors import keep_checks
from treadle.plugins.numpy._introspection._frames import current_place, is_caught, is_traced_frame
from treadle.plugins.numpy._introspection._immutable import is_immutable, is_plain, key_spellings
from treadle.plugins.numpy._introspection._origins import describe
from treadle.plugins.numpy._nesting import put_together, take_apart
from treadle.plugins.numpy._pickling import Decorated, named_like, revive
from treadle.plugins.numpy._tracer._array import TracedArray, is_supported
from treadle.plugins.numpy._tracer._base import Trace, Tracer, tracers_in
from treadle.plugins.numpy._tracer._examples import contents_now
from treadle.plugins.numpy._tracer._runtime_checks import late_message
from treadle.plugins.numpy._tracer._sizes import SymbolicInt

_Extent: TypeAlias = int | tuple[int, int]  # a number, or an operand and one of its axes
_NUMBERS = (bool, int, float, complex)
_DTYPE, _SHAPE = operator.attrgetter("dtype"), operator.attrgetter("shape")
_DECLARE = "Declare the results with treadle.op(treadle.ir.HostFunction(function, infer))."


@attrs.frozen
class _Operand:
    """The place of an operand among the arguments. `kind` is the class that the function gets."""

    kind: type

    def given(self, array: Array) -> Any:
        if self.kind is np.ndarray:
            return array
        return array.item() if self.kind in _NUMBERS else array[()]


@attrs.frozen
class _Results:
    """What a call returns: its tuples, lists and dicts, and a class, dtype and shape for a leaf."""

    outline: object
    kinds: tuple[type, ...]
    dtypes: tuple[Any, ...]
    shapes: tuple[tuple[_Extent, ...], ...]

    def shapes_for(self, operands: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
        return tuple(
            tuple(e if isinstance(e, int) else operands[e[0]].shape[e[1]] for e in shape)
            for shape in self.shapes
        )

    def infer(self, *operands: Value) -> list[TensorType]:
        return [*map(TensorType, map(DType.of, self.dtypes), self.shapes_for(operands))]


@attrs.frozen
class _Call:
    """A function with its arguments, among which each `_Operand` waits for an array."""

    function: Callable[..., Any]
    outline: object
    leaves: tuple[Any, ...]
    takes_only_arrays: bool = attrs.field(init=False)
    """Whether the operands are the arguments, as they are, which saves microseconds in a call."""

    @takes_only_arrays.default
    def _compare_with_plain_call(self) -> bool:
        is_flat = self.outline == take_apart((self.leaves, {}), [])
        return is_flat and all(type(x) is _Operand and x.kind is np.ndarray for x in self.leaves)

    def __call__(self, arrays: Sequence[Array]) -> tuple[object, list[Any]]:
        """The outline of what the function returns, and its leaves."""
        if self.takes_only_arrays:
            result = self.function(*arrays)
        else:
            supply = iter(arrays)
            given = [x.given(next(supply)) if type(x) is _Operand else x for x in self.leaves]
            args, kwargs = put_together(self.outline, iter(given))
            result = self.function(*args, **kwargs)
        if type(result) is np.ndarray:
            return None, [result]
        returned: list[Any] = []
        return take_apart(result, returned), returned


def _made_up(value: Value, extents: Mapping[Index, int]) -> Array:
    """Contents that most functions take: positive numbers that rise, or a definite matrix."""
    shape = [extents[e] if is_run_time(e) else specialise(e) for e in value.shape]
    contents = np.linspace(0.25, 0.75, int(np.prod(shape))).reshape(shape)
    if value.dtype.kind not in "fc":
        contents = np.ones(shape)
    elif len(shape) > 1 and shape[-1] == shape[-2]:
        contents = (contents + contents.mT) / (2 * shape[-1] + 1) + np.eye(shape[-1])
    return np.array(contents, value.dtype.numpy)


def _trial(call: _Call, arrays: Sequence[Array]) -> _Results:
    views = [np.require(array, requirements=["C", "A"]).view() for array in arrays]
    for view in views:
        view.flags.writeable = False
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        outline, leaves = call(views)
    for leaf in leaves or [None]:
        is_numeric = type(leaf) in (np.ndarray, *_NUMBERS) or isinstance(leaf, np.generic)
        if not (is_numeric and is_supported(np.asarray(leaf).dtype)):
            raise UnsupportedError(
                f"the host call {describe(call.function)} returns a {type(leaf).__name__}, but it"
                " can return only numbers and arrays of them, in tuples, lists and dicts"
            )
    dtypes = tuple(np.asarray(leaf).dtype for leaf in leaves)
    return _Results(outline, tuple(map(type, leaves)), dtypes, tuple(map(np.shape, leaves)))


def _learn_from_made_up(call: _Call, operands: Sequence[Value]) -> _Results:
    """Run-time sizes take two trials, which show the extents of the results that follow them."""
    places = {
        extent: (position, axis)
        for position, value in enumerate(operands)
        for axis, extent in enumerate(value.shape)
        if is_run_time(extent)
    }
    first = {extent: 32 + k for k, extent in enumerate(places)}
    results = _trial(call, [_made_up(value, first) for value in operands])
    if not places:
        return results
    second = {extent: 2 * number + 1 for extent, number in first.items()}
    others = _trial(call, [_made_up(value, second) for value in operands])
    followed = {(first[extent], second[extent]): place for extent, place in places.items()}

    def extent(one: Any, other: Any) -> _Extent:
        if one != other and (one, other) not in followed:
            raise UnsupportedError(
                f"the shape of a result of {describe(call.function)} follows a run-time size in a"
                f" way that trial calls do not show. {_DECLARE}"
            )
        return one if one == other else followed[one, other]

    pairs = zip(results.shapes, others.shapes, strict=True)
    return attrs.evolve(results, shapes=tuple(tuple(map(extent, *pair)) for pair in pairs))


def _learn(trace: Trace, call: _Call, operands: Sequence[Value]) -> _Results:
    """This call's own operands are the best trial, but it may never call the function on them."""
    for extent in (extent for value in operands for extent in value.shape):
        if not is_run_time(extent):
            specialise(extent)
    found = [contents_now(trace, value) for value in operands]
    if len(arrays := [array for array in found if array is not None]) == len(operands):
        try:
            return _trial(call, arrays)
        except Exception as error:
            if trace._is_exact or isinstance(error, UnsupportedError):
                raise
    try:
        return _learn_from_made_up(call, operands)
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"{describe(call.function)} fails on the arrays that were to show the types of its"
            f" results ({type(error).__name__}: {error}). {_DECLARE}"
        ) from error


def _checking(call: _Call, results: _Results, place: str, has_handler: bool) -> HostFunction:
    """If a call does not go as the trial did, its error has `jit` trace that call again."""
    is_fixed = all(isinstance(extent, int) for shape in results.shapes for extent in shape)

    def late(problem: str) -> Exception:
        return check_error(Failure(late_message(f"{describe(call.function)} {problem}", place)))

    @functools.wraps(call.function, assigned=("__module__", "__name__", "__qualname__"), updated=())
    def run(*operands: Array) -> tuple[Array, ...]:
        try:
            outline, leaves = call(operands)
        except Exception as error:
            if not has_handler:
                raise
            raise late(f"raises {type(error).__name__}") from error
        if outline == results.outline and tuple(map(type, leaves)) == results.kinds:
            arrays = tuple(map(np.asarray, leaves))
            shapes = results.shapes if is_fixed else results.shapes_for(operands)
            if (
                tuple(map(_DTYPE, arrays)) == results.dtypes
                and tuple(map(_SHAPE, arrays)) == shapes
            ):
                return arrays
        raise late("returns other dtypes or shapes than in its trial call")

    return HostFunction(run, results.infer)


class _HostCaller(Decorated):
    """On traced arguments it builds a host call, and on any others it is the plain function."""

    _traceable = None  # a trace runs none of the user's code that a guard would have to watch

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._wrapped = weakref.WeakValueDictionary[Hashable, HostFunction]()

    def __reduce__(self) -> Any:
        """As a `jit` function does, it goes by its name wherever the plain function would."""
        if hasattr(self, "__module__") and named_like(self) is self:
            return revive, (_HostCaller, self._name_reference), self._code_reference
        return _HostCaller, (self._function,)

    def __setstate__(self, reference: Any) -> None:
        if not vars(self):
            _HostCaller.__init__(self, reference.code)

    def _code(self) -> Any:
        return self._function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (tracers := tracers_in((args, kwargs))):
            if is_traced_frame(sys._getframe(1)):
                raise UnsupportedError(
                    f"the host call {describe(self._function)} needs an array among its arguments"
                )
            return self._function(*args, **kwargs)
        trace, leaves, operands = tracers[0]._trace, list[Any](), list[Value]()
        outline = take_apart((args, kwargs), leaves)
        leaves = [self._argument(trace, leaf, operands) for leaf in leaves]
        call = _Call(self._function, outline, tuple(leaves))
        results = _learn(trace, call, operands)
        site = current_place(), is_caught()
        key = outline, repr(leaves), *key_spellings(leaves), results, site
        function = self._wrapped.setdefault(key, _checking(call, results, *site))
        values = function(*operands)
        pairs = list(
            zip(values if len(results.kinds) > 1 else [values], results.kinds, strict=True)
        )
        arrays = [TracedArray(trace, value, kind is not np.ndarray) for value, kind in pairs]
        keep_checks(trace, arrays)
        returned = [
            trace._to_python(array, kind) if kind in _NUMBERS else array
            for array, kind in zip(arrays, results.kinds, strict=True)
        ]
        return put_together(results.outline, iter(returned))

    def _argument(self, trace: Trace, leaf: Any, operands: list[Value]) -> Any:
        """A constant itself. Anything else joins the operands."""
        if isinstance(leaf, SymbolicInt) and not is_run_time(leaf._index):
            return leaf._concrete()  # it may decide a result's shape
        kind = leaf.__class__
        if not isinstance(leaf, Tracer | np.ndarray) and (is_plain(leaf) or is_immutable(leaf)):
            return leaf
        if not (kind in (np.ndarray, *_NUMBERS) or issubclass(kind, np.generic)):
            raise UnsupportedError(
                f"the host call {describe(self._function)} cannot take a {kind.__name__}. Wrap a"
                " function of your own, which takes arrays and plain data and supplies the rest."
            )
        operands.append(trace.value(leaf))
        return _Operand(kind)


def host_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let `jit` code call any function of arrays, such as SciPy's. It runs between the kernels.

    A trial call while tracing shows the types of its results, and every later call checks them.
    """
    if not callable(function):
        raise InputError(f"host_call takes a function, not {function!r}")
    if is_traced_frame(sys._getframe(1)):
        raise UnsupportedError(
            "call treadle.host_call outside the jit function, and its result in it"
        )
    return _HostCaller(function)
