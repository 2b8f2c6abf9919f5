"""`Trace`, the state of one run of a user's function, and `Tracer`, the base of what it runs on.

A tracer is *known* if its value follows from constants, sizes and captured values alone. Python can
then have its *concrete* value, and the trace is guarded on all that went into that. The value of
any other tracer can only be *peeked* at, as for `print(x)`, and then the trace cannot be reused.
"""

import abc
import contextlib
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

import attrs
import numpy as np

from treadle import UnsupportedError
from treadle.ir import (
    Array,
    Check,
    Constant,
    Control,
    DType,
    Gather,
    Graph,
    Index,
    Input,
    Iota,
    Map,
    Size,
    TensorType,
    Value,
    View,
    example_shape,
    fixed_values,
    is_run_time,
    sizes_in,
    sizes_of,
    specialise,
)
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._introspection._frames import is_in_loop_without_source, is_ours
from treadle.plugins.numpy._nesting import leaves_of
from treadle.plugins.numpy._tracer._aliases import Aliases
from treadle.plugins.numpy._tracer._foreign import Proxy, is_proxy
from treadle.plugins.numpy._tracer._guard import Guard, Source
from treadle.plugins.numpy._tracer._journal import is_in_region, open_journals
from treadle.plugins.numpy._tracer._memory import Memory
from treadle.plugins.numpy._tracer._runtime_checks import Operation, RunTimeChecks

Known: TypeAlias = Mapping[Any, Any]  # the leaves and captured values by position, and the sizes
Owner: TypeAlias = Callable[[], Array | None]
_FUSES = Check | Constant | Gather | Input | Iota | Map | View
_KERNEL_COST = 25
MOST_UNROLLED = 25_000  # in the units of `Trace._cost`. More would take minutes to compile.
_MOST_ARRAYS = 1_000_000  # as many as a graph may have nodes


@attrs.define(eq=False)
class Trace(abc.ABC):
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
    """Whether a number has differed between traces, and so should be an input and no constant."""
    _is_open: bool = True
    _arrays: int = 0
    _guard: Guard = attrs.Factory(Guard)
    _arguments: list[Any] = attrs.Factory(list)  # the leaves of the call that is being traced
    _checks: RunTimeChecks = attrs.Factory(RunTimeChecks)
    _is_exact: bool = False
    """Whether Python gets real numbers from arrays, since a run-time check has failed."""
    _can_restart: bool = True
    """Whether the function has had no side effect yet, so that it may run again."""
    _aliases: Aliases = attrs.Factory(Aliases)
    _peeked: dict[Value, Array] = attrs.Factory(dict)
    _subclassed: list[Array] = attrs.Factory(list)  # the operands of a subclass of `ndarray`
    _is_scheduled: bool = False
    """Whether the user has a schedule for the graph, so that no checks may be added to it."""
    _records_warnings: bool = False
    _unchecked: list[Operation] = attrs.Factory(list)  # those that may meet a floating-point error
    _has_met_float_error: bool = False
    _is_in_operation: bool = False
    _is_wrapping: bool = False
    _is_general: bool = False
    """Whether it assumes neither that a size from the data is not negative, nor that Python's
    arithmetic on float arguments succeeds in a region that may not run. Both are likely."""
    _has_assumed: bool = False
    _has_control: bool = False
    """Whether it has a region, or a check for a `raise`."""
    _has_loops: bool = False  # unrolled or not
    _unrolls: bool = False
    _held_containers: dict[int, tuple[Any, list[Any]]] = attrs.Factory(dict)
    """The lists and dicts that were copied into a list of the program's, and what they held."""
    _counters: list[Size] = attrs.Factory(list)  # of the loops that are open
    _is_in_few_trips: bool = False
    """Whether the innermost loop that is open could well be unrolled instead."""
    _cost: int = 0
    """A measure of the time that compiling will take."""
    _largest: float = 0  # the most elements in an array, as far as a loop has asked
    _long: set[object] = attrs.Factory(set)  # the loops that have proved too long to unroll
    _written_by: dict[object, list[Memory]] = attrs.Factory(dict)  # each loop, when it last ran

    # The abstract methods are built on top of the tracers, in `_dispatch/_numpy_trace.py`.

    @abc.abstractmethod
    def dtype(self, operand: Any) -> Any:
        """The operand's dtype, or the class of a Python number, which adapts to others."""

    @abc.abstractmethod
    def value(self, operand: Any, dtype: Any = None) -> Value:
        """The operand in graph IR, converted to a NumPy dtype if one is given."""

    @abc.abstractmethod
    def _forbid_reuse(self, why: str) -> None:
        """Have the next call trace again. `why` tells the user the cause."""

    @abc.abstractmethod
    def _stop_at_raise(self) -> None:
        """A trace with effects must not go on past a `raise` that this call reaches."""

    @abc.abstractmethod
    def _peek(self, value: Value, why: str) -> Array:
        """The contents of a value in this call, from the interpreter. This forbids reuse."""

    @abc.abstractmethod
    def _interpret(self, value: Value) -> Array:
        """As `_peek`, but the trace may be reused, so nothing may rely on the contents."""

    @abc.abstractmethod
    def _call_function(self, function: Any, args: Any, kwargs: Any) -> Any: ...
    @abc.abstractmethod
    def _call_ufunc(self, ufunc: np.ufunc, method: str, args: Any, kwargs: Any) -> Any: ...
    @abc.abstractmethod
    def _call_operator(self, name: str, form: str, array: Any, others: Any) -> Any: ...
    @abc.abstractmethod
    def _get_item(self, array: Any, key: Any) -> Any: ...
    @abc.abstractmethod
    def _set_item(self, array: Any, key: Any, update: Any) -> None: ...
    @abc.abstractmethod
    def _to_python(self, array: Any, kind: type) -> Any: ...
    @abc.abstractmethod
    def _to_data(self, number: Any) -> Any: ...
    @abc.abstractmethod
    def _flat(self, array: Any) -> Any: ...

    @contextlib.contextmanager
    def _operation(self) -> Iterator[None]:
        """Mark the operations inside as Treadle's own, which get no checks for NumPy's errors."""
        before, self._is_in_operation = self._is_in_operation, True
        try:
            yield
        finally:
            self._is_in_operation = before

    @contextlib.contextmanager
    def _wrapping(self) -> Iterator[None]:
        """To wrap a captured value has no effect yet, and must not be left half done."""
        before, self._is_wrapping = self._is_wrapping, True
        try:
            yield
        finally:
            self._is_wrapping = before

    def _add_cost(self, value: Value | None) -> None:
        """That of computing a value. None stands for Python's arithmetic on float arguments."""
        self._cost += 1 if value is None or isinstance(value.node, _FUSES) else _KERNEL_COST
        if self._cost > MOST_UNROLLED and is_in_loop_without_source():
            raise UnsupportedError(_advice.NO_SOURCE)
        if journals := open_journals():
            size = value.type.size if value else 1
            self._largest = max(self._largest, size if isinstance(size, int) else math.inf)
            for journal in journals:
                journal.check_cost()

    def _can_use(self, index: Index) -> bool:
        """Whether its only run-time sizes are the counters of the loops that are open."""
        return all(size in self._counters for size in sizes_in(index) if is_run_time(size))

    def _count_array(self) -> None:
        """Stop a very long loop here, since a graph checks its size only when it is complete."""
        self._arrays += 1
        if self._arrays > _MOST_ARRAYS:
            raise UnsupportedError(
                f"the function makes more arrays than the limit of {_MOST_ARRAYS}, since a loop is"
                " unrolled. Loop over a range or an array, in a function that has a source file."
            )

    def _add_hidden_input(self, type_: TensorType, fetch: Callable[[Known], Array]) -> Value:
        """Add a hidden input, which is no argument of the function. Each call fetches it."""
        self._hidden[value := Input(type_).output()] = fetch
        return value

    def _input(self, value: Value, array: Any) -> Memory:
        """The memory of an array that outlives the call."""
        self._inputs[value] = Memory.of_input(value), array
        return self._inputs[value][0]

    def _written(self) -> dict[Value, Value]:
        """The inputs that the function has written to, with their new contents."""
        contents = {value: memory.value for value, (memory, _) in self._inputs.items()}
        return {value: now for value, now in contents.items() if now is not value}

    def _adopt(self, memory: Memory, other: Memory) -> None:
        """Let a local array take the place of an input with the same contents."""
        self._inputs[other.value] = memory, self._inputs[other.value][1]
        memory._value, memory.constant, memory.is_input = other.value, None, True

    def _is_constant(self, value: Value) -> bool:
        reads_only_constants = self._is_known(value) and self._constants.issuperset(_leaves(value))
        return reads_only_constants and value in fixed_values(Graph((), (value,)))

    def _reads_arrays(self, value: Value) -> bool:
        """Whether it depends on an array that outlives the call."""
        return any(leaf in self._inputs for leaf in _leaves(value))

    def _is_known(self, value: Value) -> bool:
        """Whether it follows from constants, sizes and captured values alone."""
        pending, seen = [value.node], {value.node}
        while pending:
            node = pending.pop()
            if isinstance(node, Input):
                fetch = self._hidden.get(node.output())
                if fetch is None or not can_compute(self, fetch):
                    return False
            elif isinstance(node, Control) or any(map(is_run_time, sizes_of(node))):
                return False
            new = {operand.node for operand in node.inputs} - seen
            seen |= new
            pending += new
        return True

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


def owner_of(array: Array) -> Owner:
    """A reference to the array that owns the memory. It is weak wherever that is possible."""
    owner = array if array.base is None else array.base
    return weakref.ref(owner) if isinstance(owner, np.ndarray) else lambda: array


def holds_tracer(operand: Any) -> bool:
    return isinstance(operand, list | tuple) and any(
        isinstance(item, Tracer) or holds_tracer(item) for item in operand
    )


def tracers_in(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tracer)]


def _leaves(value: Value) -> tuple[Value, ...]:
    return tuple(node.output() for node in Graph((), (value,)).nodes if isinstance(node, Input))


class ConcreteValues(dict[Any, Any]):
    """What is known while tracing. With `guarded`, the trace is guarded on each value it gives."""

    def __init__(self, trace: Trace, *, guarded: bool) -> None:
        self._trace, self._guarded = trace, guarded

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, Size):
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
        if not isinstance(key, Size) and key not in trace._captured:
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
    """Takes the place of an array or a number. `__class__` gives the class of the real thing."""

    _trace: Trace

    def _is_known(self) -> bool:
        """Whether `_concrete` can give its value."""
        return True

    def _concrete(self) -> Any:
        raise NotImplementedError

    def _as_index(self) -> Index:
        """It as an extent or a position. An integer from the data gives a run-time size."""
        return operator.index(self)  # type: ignore[arg-type]

    def _peek(self, why: str) -> Any:
        """Its value in this call, known or not. `why` says why the next call traces again."""
        self._trace._forbid_reuse(why)
        return self._concrete()

    def _for_text(self) -> Any:
        return self._peek("it makes text of an array's contents")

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
        """Note a search for an attribute that a plain array lacks, but a subclass may have."""
        self._ask_subclasses(f"its attribute {name!r}", lambda array: hasattr(array, name))
        if self._trace._subclassed:  # the next such array may have it
            self._trace._forbid_reuse(f"it looks for {name!r} on an array of a subclass")

    def _text(self, convert: Callable[[Any], str]) -> str:
        """Treadle's own messages only describe a tracer, so they need no contents."""
        if self._trace._is_open and not is_ours(sys._getframe(2)):
            if is_in_region() and not self._is_known():
                raise UnsupportedError("it makes text of a number that only the program knows")
            return convert(self._for_text())
        return self._describe()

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
        if any(is_proxy(arg) and hasattr(type(arg), "__array_ufunc__") for arg in args):
            return NotImplemented  # NumPy asks that object next
        if not hasattr(type(self), "_by_kind") and any(hasattr(type(a), "_by_kind") for a in args):
            return NotImplemented  # likewise for a number whose type the data decides
        return self._trace._call_ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, Proxy) for kind in types):
            return NotImplemented
        return self._trace._call_function(function, args, kwargs)


def peeked(operand: Any, why: str) -> Any:
    """What Python would have in place of an operand in this call. An array comes as a copy."""
    return operand._peek(why) if isinstance(operand, Tracer) else operand
