"""One run of a user's function on tracers."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import attrs
import numpy as np

from treadle import ops
from treadle._errors import InputError, UnsupportedError
from treadle.ir import (
    Array,
    DType,
    Graph,
    Input,
    Size,
    TensorType,
    Value,
    specialise,
)
from treadle.ir._graphs._graph import MAX_NODES
from treadle.ir._graphs._primitives import _mentions_size
from treadle.ir._indices._index import Symbolic
from treadle.ir._indices._sizes import example_shape
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._introspection._frames import current_place, is_handled
from treadle.plugins.numpy._tracer._aliases import Aliases
from treadle.plugins.numpy._tracer._error_settings import armed_errors
from treadle.plugins.numpy._tracer._foreign import (
    has_own_rules,
    is_proxy,
    is_proxy_class,
    is_subclass_array,
    unwrapped,
)
from treadle.plugins.numpy._tracer._guard import Guard, Source
from treadle.plugins.numpy._tracer._memory import Memory
from treadle.plugins.numpy._tracer._runtime_checks import RunTimeChecks
from treadle.runtime._memory._arrays import DeviceArray
from treadle.runtime._memory._host_adapters import _DLPACK_HOST
from treadle.runtime._memory._origin import adapters

if TYPE_CHECKING:
    from treadle.plugins.numpy._dispatch._float_errors import Operation

Known: TypeAlias = Mapping[Any, Any]  # the leaves and captured values by position, and the sizes
Owner: TypeAlias = Callable[[], Array | None]


class _DoesNotFitError(InputError, OverflowError):
    """NumPy raises an `OverflowError`, which the function may catch."""


@attrs.define(eq=False)
class Trace:
    """What a converter of the `numpy` front end gets first: it turns operands into values."""

    _converters: Mapping[str, Callable[..., Any]]
    _hidden: dict[Value, Callable[[Known], Array]] = attrs.Factory(dict)
    _constants: set[Value] = attrs.Factory(set)  # the hidden inputs that never change
    _copied: list[Owner] = attrs.Factory(list)  # the arrays that those were copied from
    _inputs: dict[Value, tuple[Memory, Any]] = attrs.Factory(dict)  # arguments and captured arrays
    _captured: dict[int, tuple[Any, Callable[[], None]]] = attrs.Factory(dict)
    """By its key in `Known`, each captured value and what guards that it stays the same."""
    _observed: set[Value] = attrs.Factory(set)  # the inputs whose contents Python has seen
    _varies: Callable[[Array], bool] = lambda _: False
    """Whether a number that looks constant had better not be compiled in."""
    _is_open: bool = True
    _arrays: int = 0
    _guard: Guard = attrs.Factory(Guard)
    _arguments: list[Any] = attrs.Factory(list)  # the leaves of the call that is being traced
    _checks: RunTimeChecks = attrs.Factory(RunTimeChecks)
    _is_exact: bool = False
    """Whether Python gets real numbers from arrays, since a late check has failed."""
    _can_restart: bool = True
    """Whether all its effects so far wait for the call to end."""
    _aliases: Aliases = attrs.Factory(Aliases)
    _peeked: dict[Value, Array] = attrs.Factory(dict)
    _subclassed: list[Array] = attrs.Factory(list)  # the operands of a subclass of `ndarray`
    _is_scheduled: bool = False
    """Whether the user's steps will apply to the graph, which checks must then leave as it is."""
    _records_warnings: bool = False
    _unchecked: list[Operation] = attrs.Factory(list)  # those that may meet a floating-point error
    _has_met_float_error: bool = False
    _is_in_operation: bool = False

    def _forbid_reuse(self, why: str) -> None:
        """Have the next call trace again. So this trace may as well know the float arguments."""
        from treadle.plugins.numpy._dispatch._operation import add_checks
        from treadle.plugins.numpy._tracer._peeking import interpret

        if self._guard.retrace_reason is None:
            self._guard.retrace_reason = current_place() + why
            for key, leaf in enumerate(self._arguments):
                if type(leaf) is float:
                    self._captured[key] = leaf, lambda: None
            add_checks(self, sparse=False)  # after an effect, a false alarm would fail the call
            if self._can_restart and not is_handled():  # the last moment before an effect
                self._checks.verify(
                    functools.partial(interpret, self), ConcreteValues(self, guarded=False)
                )

    @contextlib.contextmanager
    def _operation(self) -> Iterator[None]:
        """While it is held, operations are Treadle's own steps toward one of the user's."""
        before, self._is_in_operation = self._is_in_operation, True
        try:
            yield
        finally:
            self._is_in_operation = before

    def _count_array(self) -> None:
        """A graph's own limit is checked only once it is whole, which a vast loop never is."""
        self._arrays += 1
        if self._arrays > MAX_NODES:
            raise UnsupportedError(
                f"the function makes more arrays than the limit of {MAX_NODES}, since its loops are"
                " unrolled. Compile the body of a loop, and call it several times."
            )

    def dtype(self, operand: Any) -> Any:
        """The operand's dtype, or `int` or `float` for a Python number, which adapts to others."""
        if isinstance(operand := unwrapped(operand), Tracer):
            return operand._promotes_as()
        if holds_tracer(operand):
            return np.result_type(*(np.dtype(self.dtype(item)) for item in operand))
        _require_plain(operand)
        return type(operand) if type(operand) in (int, float) else np.asarray(operand).dtype

    def value(self, operand: Any, dtype: Any = None) -> Value:
        """The operand in graph IR, converted to a NumPy dtype if one is given."""
        from treadle.plugins.numpy._dispatch._operation import watched_cast

        operand = unwrapped(operand)
        target = DType.of(self.dtype(operand) if dtype is None else dtype)
        if isinstance(operand, Tracer):
            if operand._trace is not self:
                raise UnsupportedError(_advice.KEPT)
            if dtype is None or self._is_in_operation:
                return operand._as_value(target)
            return watched_cast(operand, target)
        if holds_tracer(operand):
            items = [ops.expand_dims(self.value(item, target.numpy), [0]) for item in operand]
            return ops.concatenate(items, 0)
        _require_plain(operand)
        if is_subclass_array(operand):
            self._subclassed.append(operand)
        try:
            is_armed = not self._is_in_operation and armed_errors(self._records_warnings)
            with np.errstate() if is_armed else np.errstate(all="ignore"):
                array = np.array(operand, target.numpy, order="C")  # the original may change later
        except OverflowError:
            raise _DoesNotFitError(f"{operand} does not fit in {target}") from None
        if isinstance(operand, np.ndarray):
            self._copied.append(owner_of(operand))
        if array.size <= 1 and not self._varies(array):
            return ops.constant(array)
        self._constants.add(value := self._hide(TensorType(target, array.shape), lambda _: array))
        return value

    def _hide(self, type_: TensorType, fetch: Callable[[Known], Array]) -> Value:
        self._hidden[value := Input(type_).output()] = fetch
        return value

    def _input(self, value: Value, array: Any) -> Memory:
        """The memory of an array that outlives the call."""
        self._inputs[value] = Memory.of_input(value), array
        return self._inputs[value][0]

    def _adopt(self, memory: Memory, other: Memory) -> None:
        """Let a local array take the place of an input with the same contents."""
        self._inputs[other.value] = memory, self._inputs[other.value][1]
        memory._value, memory.constant, memory.is_input = other.value, None, True

    def _is_constant(self, value: Value) -> bool:
        nodes = Graph((), (value,)).nodes
        return self._constants.issuperset(_leaves(value)) and not any(map(_mentions_size, nodes))

    def _reads_arrays(self, value: Value) -> bool:
        """Whether it depends on an array that outlives the call."""
        return any(leaf in self._inputs for leaf in _leaves(value))

    def _is_known(self, value: Value) -> bool:
        """Whether it follows from constants, sizes and captured values alone."""
        leaves = _leaves(value)
        return all(
            leaf in self._hidden and can_compute(self, self._hidden[leaf]) for leaf in leaves
        )

    def _evaluate(self, value: Value) -> Array:
        """The contents in this call. The trace then holds only while they stay the same."""
        if not self._is_known(value):
            raise UnsupportedError(_advice.CONVERSION if self._is_open else _advice.KEPT)
        leaves, sizes = _leaves(value), dict[Size, int]()
        self._observed.update(leaves)
        arrays = [self._hidden[leaf](ConcreteValues(self, guarded=True)) for leaf in leaves]
        while True:
            try:
                result = np.asarray(Graph(leaves, (value,)).evaluate(arrays, sizes)[0]).view()
            except KeyError as error:  # only the sizes that it needs are specialised
                if not isinstance(size := error.args[0], Size) or size in sizes:
                    raise
                sizes[size] = specialise(size)
            else:
                result.flags.writeable = False
                return result

    def _converter(self, name: str) -> Callable[..., Any]:
        if name not in self._converters:
            raise UnsupportedError(_advice.no_converter(name))
        return self._converters[name]


def _require_plain(operand: Any) -> None:
    """Refuse what is not merely numbers on the host. NumPy would fetch them in every call."""
    if has_own_rules(operand):
        raise UnsupportedError(_advice.own_rules(operand.__class__))
    if isinstance(operand, DeviceArray):
        raise UnsupportedError(_advice.ON_DEVICE)
    if not is_proxy(operand) and adapters(type(operand)):  # type: ignore[arg-type]
        place = getattr(operand, "__dlpack_device__", None)
        if place is None or place()[0] not in _DLPACK_HOST:
            raise UnsupportedError(_advice.ON_DEVICE)
        try:
            np.asarray(operand)
        except (RuntimeError, TypeError) as error:  # it requires grad, or NumPy lacks its dtype
            raise UnsupportedError(
                f"NumPy cannot read a captured {type(operand).__name__} ({error}). Pass it as an"
                " argument, detached if it requires grad."
            ) from None


def owner_of(array: Array) -> Owner:
    """Gives the array that holds its memory, for as long as anything else needs that."""
    owner = array if array.base is None else array.base
    return weakref.ref(owner) if isinstance(owner, np.ndarray) else lambda: array


def holds_tracer(operand: Any) -> bool:
    return isinstance(operand, list | tuple) and any(
        isinstance(item, Tracer) or holds_tracer(item) for item in operand
    )


def _leaves(value: Value) -> tuple[Value, ...]:
    return tuple(node.output() for node in Graph((), (value,)).nodes if isinstance(node, Input))


class ConcreteValues(dict[Any, Any]):
    """What is known while tracing. With `guarded`, the trace is guarded on each value it gives."""

    def __init__(self, trace: Trace, *, guarded: bool) -> None:
        self._trace, self._guarded = trace, guarded

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, Symbolic):
            return specialise(key) if self._guarded else example_shape((key,))[0]
        if key not in self._trace._captured:
            raise UnsupportedError(_advice.FLOAT_ARGUMENT)
        value, guard = self._trace._captured[key]
        if self._guarded:
            guard()
        return value


class Specialising(ConcreteValues):
    """It gives float arguments too. The trace then holds only while they keep their values."""

    def __missing__(self, key: Any) -> Any:
        trace = self._trace
        if not isinstance(key, Symbolic) and key not in trace._captured:
            trace._guard.require_equal(Source(f"leaves[{key}]", ()), trace._arguments[key])
            trace._captured[key] = trace._arguments[key], lambda: None
        return super().__missing__(key)


def can_compute(trace: Trace, compute: Callable[[Known], Any]) -> bool:
    try:
        compute(ConcreteValues(trace, guarded=False))
    except UnsupportedError:
        return False
    return True


class Tracer:
    """Something whose value is not known while the function is traced."""

    _trace: Trace

    def _is_known(self) -> bool:
        """Whether `_now` can give its value."""
        return True

    def _concrete(self) -> Any:
        raise NotImplementedError

    def _peek(self, why: str) -> Any:
        """Its value in this call, known or not. `why` says why the next call traces again."""
        self._trace._forbid_reuse(why)
        return self._concrete()

    def _for_text(self) -> Any:
        from treadle.plugins.numpy._tracer._peeking import contents

        return contents(self, "it makes text of an array's contents")

    def _example(self) -> Any:
        """A real object of the class that it stands for."""
        kind: Any = self.__class__
        return np.zeros(0) if kind is np.ndarray else kind(0)

    def _describe(self) -> str:
        return f"<traced {self.__class__.__name__}>"

    def _ask_subclasses(self, question: str, differs: Callable[[Array], bool]) -> None:
        """NumPy passes a subclass on from array to array, and the trace does not follow that."""
        for array in self._trace._subclassed:
            if issubclass(self.__class__, np.ndarray) and differs(array):
                raise UnsupportedError(_advice.subclass(question, type(array)))

    def _ask_for_attribute(self, name: str) -> None:
        """It is one that a plain array lacks."""
        self._ask_subclasses(f"its attribute {name!r}", lambda array: hasattr(array, name))
        if self._trace._subclassed:  # the next such array may have it
            self._trace._forbid_reuse(f"it looks for {name!r} on an array of a subclass")

    def _text(self, convert: Callable[[Any], str]) -> str:
        from treadle.plugins.numpy._tracer._peeking import text_of

        return text_of(self, convert, sys._getframe(2))

    def __repr__(self) -> str:
        return self._text(repr)

    def __str__(self) -> str:
        return self._text(str)

    def __format__(self, spec: str) -> str:
        return self._text(lambda value: format(value, spec))

    def _promotes_as(self) -> Any:
        raise NotImplementedError

    def _as_value(self, dtype: DType) -> Value:
        raise NotImplementedError

    def __dir__(self) -> list[str]:
        return dir(self._example())

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UnsupportedError("a traced value cannot be pickled; do that outside the function")

    def __sizeof__(self) -> NoReturn:
        raise UnsupportedError("a traced value has no size in Python's memory; use .nbytes")

    def __copy__(self) -> Any:
        return self  # a number is immutable

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        from treadle.plugins.numpy._dispatch._calls import call_ufunc

        if any(is_proxy(arg) and hasattr(type(arg), "__array_ufunc__") for arg in args):
            return NotImplemented  # NumPy asks that object next
        return call_ufunc(self._trace, ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from treadle.plugins.numpy._dispatch._calls import call_function

        if any(is_proxy_class(kind) for kind in types):
            return NotImplemented
        return call_function(self._trace, function, args, kwargs)
