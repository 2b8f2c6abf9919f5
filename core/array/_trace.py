"""One run of a user's function on stand-ins, and the stand-ins for Python numbers."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle import ops
from treadle._errors import InputError, UnsupportedError
from treadle.array import _advice
from treadle.array._deferred import Deferred
from treadle.array._memory import Memory
from treadle.ir import (
    Array,
    DType,
    Graph,
    Index,
    Input,
    Size,
    TensorType,
    Value,
    evaluate_index,
    is_equal,
    is_less,
    specialise,
)
from treadle.ir._index import Symbolic
from treadle.ir._primitives import _mentions_size
from treadle.ir._sizes import example_shape
from treadle.runtime._arrays import DeviceArray
from treadle.runtime._host_adapters import _DLPACK_HOST
from treadle.runtime._origin import adapters

Known: TypeAlias = Mapping[Any, Any]  # the leaves and captured values by position, and the sizes
Owner: TypeAlias = Callable[[], Array | None]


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

    def dtype(self, operand: Any) -> Any:
        """The operand's dtype, or `int` or `float` for a Python number, which adapts to others."""
        if isinstance(operand, StandIn):
            return operand._promotes_as()
        if holds_stand_in(operand):
            return np.result_type(*(np.dtype(self.dtype(item)) for item in operand))
        _refuse_on_device(operand)
        return type(operand) if type(operand) in (int, float) else np.asarray(operand).dtype

    def value(self, operand: Any, dtype: Any = None) -> Value:
        """The operand in graph IR, converted to a NumPy dtype if one is given."""
        target = DType.of(self.dtype(operand) if dtype is None else dtype)
        if isinstance(operand, StandIn):
            if operand._trace is not self:
                raise UnsupportedError(_advice.KEPT)
            return operand._as_value(target)
        if holds_stand_in(operand):
            items = [ops.expand_dims(self.value(item, target.numpy), [0]) for item in operand]
            return ops.concatenate(items, 0)
        _refuse_on_device(operand)
        if has_own_rules(operand):
            raise UnsupportedError(
                f"a {type(operand).__name__} cannot be compiled; use a plain array"
            )
        try:
            with np.errstate(all="ignore"):
                array = np.array(operand, target.numpy, order="C")  # the original may change later
        except OverflowError:
            raise InputError(f"{operand} does not fit in {target}") from None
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
            leaf in self._hidden and _can_compute(self, self._hidden[leaf]) for leaf in leaves
        )

    def _evaluate(self, value: Value) -> Array:
        """The contents in this call. The trace then holds only while they stay the same."""
        if not self._is_known(value):
            raise UnsupportedError(_advice.CONVERSION if self._is_open else _advice.KEPT)
        leaves, sizes = _leaves(value), dict[Size, int]()
        self._observed.update(leaves)
        arrays = [self._hidden[leaf](_Now(self, settle=True)) for leaf in leaves]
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


def has_own_rules(array: Any) -> bool:
    """Whether it is a matrix, a masked array or a data frame, whose operators are not NumPy's."""
    return isinstance(array, np.matrix) or hasattr(array, "mask")


def _refuse_on_device(operand: Any) -> None:
    """NumPy would fetch it to the host in every call, or take it apart element by element."""
    if isinstance(operand, DeviceArray):
        raise UnsupportedError(_advice.ON_DEVICE)
    if adapters(type(operand)):  # type: ignore[arg-type]
        place = getattr(operand, "__dlpack_device__", None)
        if place is None or place()[0] not in _DLPACK_HOST:
            raise UnsupportedError(_advice.ON_DEVICE)


def owner_of(array: Array) -> Owner:
    """Gives the array that holds its memory, for as long as anything else needs that."""
    owner = array if array.base is None else array.base
    return weakref.ref(owner) if isinstance(owner, np.ndarray) else lambda: array


def holds_stand_in(operand: Any) -> bool:
    return isinstance(operand, list | tuple) and any(
        isinstance(item, StandIn) or holds_stand_in(item) for item in operand
    )


def _leaves(value: Value) -> tuple[Value, ...]:
    return tuple(node.output() for node in Graph((), (value,)).nodes if isinstance(node, Input))


class _Now(dict[Any, Any]):
    """What is known while tracing. With `settle`, the trace is guarded on each value it gives."""

    def __init__(self, trace: Trace, *, settle: bool) -> None:
        self._trace, self._settle = trace, settle

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, Symbolic):
            return specialise(key) if self._settle else example_shape((key,))[0]
        if key not in self._trace._captured:
            raise UnsupportedError(_advice.FLOAT_ARGUMENT)
        value, guard = self._trace._captured[key]
        if self._settle:
            guard()
        return value


def _can_compute(trace: Trace, compute: Callable[[Known], Any]) -> bool:
    try:
        compute(_Now(trace, settle=False))
    except UnsupportedError:
        return False
    return True


class StandIn:
    """Something whose value is not known while the function is traced."""

    _trace: Trace

    def _is_known(self) -> bool:
        """Whether `_now` can give its value."""
        return True

    def _now(self) -> Any:
        raise NotImplementedError

    def _promotes_as(self) -> Any:
        raise NotImplementedError

    def _as_value(self, dtype: DType) -> Value:
        raise NotImplementedError

    def __copy__(self) -> Any:
        return self  # a number is immutable

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        from treadle.array._dispatch import call_ufunc

        return call_ufunc(self._trace, ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from treadle.array._dispatch import call_function

        return call_function(self._trace, function, args, kwargs)


def on_host(number: Any) -> Callable[[Known], Any] | None:
    if isinstance(number, RuntimeFloat):
        return number._compute
    if isinstance(number, SymbolicInt):
        index = number._index
        return lambda known: evaluate_index(index, known)
    return (lambda _: number) if type(number) in (bool, int, float) else None


def _float_operator(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: StandIn, other: Any) -> Any:
        left, right = map(on_host, (other, self) if swapped else (self, other))
        if left is None or right is None:
            return NotImplemented
        return RuntimeFloat(self._trace, Deferred(function, (left, right)))

    return method


def _float_comparison(function: Callable[[Any, Any], Any]) -> Any:
    def method(self: RuntimeFloat, other: Any) -> Any:
        left, right = self._compute, on_host(other)
        if right is None:
            return NotImplemented
        result = RuntimeBool(self._trace, Deferred(function, (left, right)))
        return result._now() if result._is_known() else result

    return method


class RuntimeFloat(StandIn):
    """A float argument, or Python arithmetic on some. Each call works it out on the host."""

    def __init__(self, trace: Trace, compute: Callable[[Known], float]) -> None:
        self._trace, self._compute = trace, compute

    def _promotes_as(self) -> Any:
        return float

    def _as_value(self, dtype: DType) -> Value:
        compute = self._compute

        def fetch(known: Known) -> Array:
            number = compute(known)
            if -6e4 < number < 6e4 and dtype.kind == "f":  # no dtype overflows; errstate is slow
                return np.asarray(number, dtype.numpy)
            with np.errstate(all="ignore"):
                return np.asarray(number, dtype.numpy)

        return self._trace._hide(TensorType(dtype, ()), fetch)

    def _now(self) -> float:
        """The value, if it depends on no float argument. The program is specialised on it."""
        return self._compute(_Now(self._trace, settle=True))

    def _is_known(self) -> bool:
        return _can_compute(self._trace, self._compute)

    def __repr__(self) -> str:
        return repr(self._now()) if self._is_known() else "<traced float>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return self if name == "real" else getattr(self._now(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def __neg__(self) -> RuntimeFloat:
        return _float_operator(lambda value, _: -value)(self, 0)  # type: ignore[no-any-return]

    def __pos__(self) -> RuntimeFloat:
        return self

    def __abs__(self) -> RuntimeFloat:
        return _float_operator(lambda value, _: abs(value))(self, 0)  # type: ignore[no-any-return]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self._now(), dtype)

    __add__, __radd__ = _float_operator(operator.add), _float_operator(operator.add, True)
    __sub__, __rsub__ = _float_operator(operator.sub), _float_operator(operator.sub, True)
    __mul__, __rmul__ = _float_operator(operator.mul), _float_operator(operator.mul, True)
    __mod__, __rmod__ = _float_operator(operator.mod), _float_operator(operator.mod, True)
    __pow__, __rpow__ = _float_operator(operator.pow), _float_operator(operator.pow, True)
    __truediv__ = _float_operator(operator.truediv)
    __rtruediv__ = _float_operator(operator.truediv, True)
    __floordiv__ = _float_operator(operator.floordiv)
    __rfloordiv__ = _float_operator(operator.floordiv, True)
    __eq__, __ne__ = _float_comparison(operator.eq), _float_comparison(operator.ne)
    __lt__, __le__ = _float_comparison(operator.lt), _float_comparison(operator.le)
    __gt__, __ge__ = _float_comparison(operator.gt), _float_comparison(operator.ge)


class RuntimeBool(RuntimeFloat):
    """A comparison of float arguments. NumPy's functions can take it, but an `if` cannot."""

    def _promotes_as(self) -> Any:
        return np.dtype(bool)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return bool


def _settle_on(cls: type[RuntimeFloat | SymbolicInt], names: str) -> None:
    """Give a stand-in for a number the special methods that need its value."""

    def settled(name: str) -> Callable[..., Any]:
        def method(self: Any, *others: Any) -> Any:
            if any(isinstance(other, np.ndarray | np.generic) for other in others):
                return NotImplemented
            if cls is RuntimeBool and RuntimeFloat in map(type, others):
                return NotImplemented
            plain = (o._now() if isinstance(o, StandIn) else o for o in others)
            return getattr(self._now(), name)(*plain)

        return method

    for name in names.split():
        setattr(cls, f"__{name}__", settled(f"__{name}__"))


def as_index(extent: Any) -> Index:
    """An integer or a symbolic extent of the user's, as an index."""
    return extent._index if isinstance(extent, SymbolicInt) else operator.index(extent)


def from_index(trace: Trace, index: Index) -> Any:
    return SymbolicInt(trace, index) if isinstance(index, Symbolic) else index


def _int_operator(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: SymbolicInt, other: Any) -> Any:
        if type(other) not in (int, bool, SymbolicInt):
            return _float_operator(function, swapped)(self, other)
        left, right = map(as_index, (other, self) if swapped else (self, other))
        if function in (operator.floordiv, operator.mod) and not is_less(0, right):
            left, right = specialise(left), specialise(right)
        return from_index(self._trace, function(left, right))

    return method


def _comparison(symbolic: Callable[[Index, Index], bool], plain: Callable[[Any, Any], Any]) -> Any:
    def method(self: SymbolicInt, other: Any) -> Any:
        if isinstance(other, int | np.integer | SymbolicInt):
            return symbolic(self._index, as_index(other))
        return plain(int(self), other) if isinstance(other, float) else NotImplemented

    return method


class SymbolicInt(StandIn):
    """A dynamic extent. Comparing it adds a guard; using it as a plain int specialises on it."""

    def __init__(self, trace: Trace, index: Index) -> None:
        self._trace, self._index = trace, index

    def _promotes_as(self) -> Any:
        return int

    def _as_value(self, dtype: DType) -> Value:
        if dtype.kind in "iu" and dtype is not DType.INT64:
            limits = np.iinfo(dtype.numpy)
            if is_less(self._index, limits.min) or is_less(min(limits.max, 2**62), self._index):
                raise InputError(f"{int(self)} does not fit in {dtype}")
        return ops.cast(ops.size_value(self._index), dtype)

    def _now(self) -> int:
        return specialise(self._index)

    __index__ = __int__ = _now

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    def __pos__(self) -> SymbolicInt:
        return self

    def __bool__(self) -> bool:
        return not is_equal(self._index, 0)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(int(self))

    def __neg__(self) -> Any:
        return from_index(self._trace, -self._index)

    def __abs__(self) -> Any:
        return -self if is_less(self._index, 0) else self

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def __rpow__(self, other: Any) -> Any:
        return other ** int(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(int(self), dtype)

    __add__, __radd__ = _int_operator(operator.add), _int_operator(operator.add, True)
    __sub__, __rsub__ = _int_operator(operator.sub), _int_operator(operator.sub, True)
    __mul__, __rmul__ = _int_operator(operator.mul), _int_operator(operator.mul, True)
    __mod__, __rmod__ = _int_operator(operator.mod), _int_operator(operator.mod, True)
    __floordiv__ = _int_operator(operator.floordiv)
    __rfloordiv__ = _int_operator(operator.floordiv, True)
    __truediv__ = _float_operator(operator.truediv)
    __rtruediv__ = _float_operator(operator.truediv, True)
    __eq__ = _comparison(is_equal, operator.eq)
    __ne__ = _comparison(lambda a, b: not is_equal(a, b), operator.ne)
    __lt__ = _comparison(is_less, operator.lt)
    __gt__ = _comparison(lambda a, b: is_less(b, a), operator.gt)
    __le__ = _comparison(lambda a, b: not is_less(b, a), operator.le)
    __ge__ = _comparison(lambda a, b: not is_less(a, b), operator.ge)


_NEED_VALUE = "float round trunc floor ceil format divmod rdivmod"
_settle_on(RuntimeFloat, f"{_NEED_VALUE} bool int hash")
_settle_on(RuntimeBool, "index neg pos abs invert and rand or ror xor rxor add radd sub rsub")
_settle_on(RuntimeBool, "mul rmul mod rmod pow rpow floordiv rfloordiv")
_settle_on(
    SymbolicInt, f"{_NEED_VALUE} invert and rand or ror xor rxor lshift rlshift rshift rrshift"
)
