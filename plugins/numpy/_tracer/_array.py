"""The tracer for an array: NumPy's operators, methods and functions on it build graph IR."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from treadle import InputError, UnsupportedError, ops
from treadle.ir import Array, Check, DType, Index, Map, Op, Value, specialise
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._introspection._frames import is_reading_attribute
from treadle.plugins.numpy._tracer._aliases import watchable_copy
from treadle.plugins.numpy._tracer._base import Trace, Tracer
from treadle.plugins.numpy._tracer._memory import ROW_MAJOR, Memory
from treadle.plugins.numpy._tracer._sizes import from_index

SMALL = 4096  # elements. NumPy itself computes on constants up to this size, while tracing.
_IN_PLACE = ("sort", "partition")
_NO_FUNCTION = ("resize",)  # NumPy's function of this name means something else


class _Operators(Tracer, NDArrayOperatorsMixin):
    """Python's operators, each of which goes to the trace."""


def _define_operator(name: str, form: str = "") -> None:
    def method(self: Tracer, *others: Any) -> Any:
        return self._trace._call_operator(name, form, self, others)

    setattr(_Operators, f"__{form}{name}__", method)


for _name in "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split():
    for _form in ("", "r", "i"):
        _define_operator(_name, _form)
for _name in "lt le eq ne gt ge neg abs".split():
    _define_operator(_name)


class TracedArray(_Operators):
    """`_scalar` says that NumPy would have an immutable scalar here, and not an array of rank 0."""

    def __init__(self, trace: Trace, contents: Value | Memory, scalar: bool = False) -> None:
        memory = contents if isinstance(contents, Memory) else Memory(contents, None)
        trace._count_array()
        trace._add_cost(memory._value)
        vars(self).update(_trace=trace, _scalar=scalar and not memory.shape)
        self._move_to(memory)

    _memory: Memory
    _scalar: bool

    def _move_to(self, memory: Memory) -> None:
        vars(self)["_memory"] = memory
        memory.add_user(self)

    @property
    def _value(self) -> Value:
        return self._memory.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self._trace._subclassed and is_reading_attribute(sys._getframe(1), "__class__"):
            self._ask_subclasses("its class", lambda _: True)
        return self.dtype.type if self._scalar else np.ndarray

    def _promotes_as(self) -> Any:
        return self.dtype

    def _as_value(self, dtype: DType) -> Value:
        return ops.cast(self._value, dtype)

    def _is_known(self) -> bool:
        return self._memory.root.constant is not None or self._trace._is_known(self._value)

    def _concrete(self) -> Any:
        """The contents, if they depend on no argument. The program is specialised on them."""
        array = self._memory.constant
        array = self._trace._evaluate(self._value) if array is None else array
        return array[()] if self._scalar else array

    def _as_index(self) -> Index:
        if self.ndim or self.dtype.kind not in "iu" or self._is_known():
            return super()._as_index()
        count, checks = self._as_value(DType.INT64), self._trace._checks
        if checks.raised:  # an `assert` may be there to rule out a vast size
            count = ops.where(checks.token["chain"], count, 0)
        if not (self._trace._is_general or self._trace._guard.retrace_reason):
            self._trace._has_assumed = True  # a call that proves it negative is traced again
            if _is_negation(self._value):  # as in `x[:-k]`
                return -ops.run_time_size(ops.subtract(0, count))
            return ops.run_time_size(count)
        parts = (ops.elementwise(Op.MAX, part, 0) for part in (count, ops.subtract(0, count)))
        return operator.sub(*map(ops.run_time_size, parts))  # type: ignore[no-any-return]

    def _peek(self, why: str) -> Any:
        array = self._trace._peek(self._value, why)
        return array[()] if self._scalar else array

    def _for_text(self) -> Any:
        """The text of an array, unlike a scalar's, depends on NumPy's print options too."""
        return self._concrete() if self._scalar and self._is_known() else super()._for_text()

    def _describe(self) -> str:
        return f"<traced {self._value.type}>"

    def _concrete_or_refuse(self, advice: str) -> Any:
        if not self._is_known():
            raise UnsupportedError(advice if self._trace._is_open else _advice.KEPT)
        return self._concrete()

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._memory._value.dtype.numpy

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(from_index(self._trace, extent) for extent in self._memory.shape)

    @property
    def ndim(self) -> int:
        return len(self._memory.shape)

    @property
    def size(self) -> Any:
        return from_index(self._trace, self._memory._value.type.size)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:  # noqa: N802
        return self.transpose()

    @property
    def mT(self) -> Any:  # noqa: N802
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Any:
        return self._part(ops.real) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Any:
        return self._part(ops.imag) if self.dtype.kind == "c" else _apply(np.imag, self)

    def _part(self, part: Callable[[Value], Value]) -> Any:
        if self._scalar:
            return TracedArray(self._trace, part(self._value), scalar=True)
        return TracedArray(self._trace, self._memory.view_of_part(part))

    @property
    def flat(self) -> Any:
        return self._trace._flat(self)

    def item(self, *position: Any) -> Any:
        if self._is_known():
            return self._concrete().item(*position)
        key = position[0] if len(position) == 1 else position
        one = self[key] if isinstance(key, tuple) else self.flat[key]
        kind = {"b": bool, "i": int, "u": int, "c": complex}.get(self.dtype.kind, float)
        return self._trace._to_python(one, kind)

    def conj(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return _apply(np.reshape, self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return _apply(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return (self.ravel() if order == "C" else self.ravel(order)).copy()

    def copy(self, order: str = "C") -> TracedArray:
        layout = self._memory.order if order in ("K", "A") else None
        memory = Memory(self._value, ROW_MAJOR if order == "C" else layout)
        if self._memory.root.constant is not None:
            memory.constant = np.asarray(self._concrete())
        return TracedArray(self._trace, memory, self._scalar)

    def __copy__(self) -> TracedArray:
        return self.copy("K")

    def astype(
        self,
        dtype: Any,
        order: str = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        if not np.can_cast(self.dtype, dtype, casting):
            raise InputError(f"cannot cast {self.dtype} to {np.dtype(dtype)} as {casting!r}")
        if order != "K" and not copy:
            raise UnsupportedError("astype with an order compiles only if it may copy")
        result = _apply(np.astype, self, dtype, copy=copy)
        return result if order == "K" else result.copy(order)

    def view(self, dtype: Any = None) -> Any:
        """The same bits as a dtype of the same width. Neither array can be written afterwards."""
        if dtype is None or dtype is np.ndarray or np.dtype(dtype) == self.dtype:
            return self if self._scalar else self[...]
        old, new = DType.of(self.dtype), DType.of(dtype)
        if old.itemsize != new.itemsize or new is DType.BOOL or "c" in (old.kind, new.kind):
            raise UnsupportedError(
                f"a view of {old} as {new} cannot be compiled; only one as real numbers of the same"
                " width can"
            )
        bits = self._as_value(DType.UINT8) if old is DType.BOOL else self._value
        memory = Memory(bits if bits.dtype is new else ops.bitcast(bits, new), self._memory.order)
        if not self._scalar:
            memory.refusal = self._memory.root.refusal = _advice.VIEW_OF_BITS
        return TracedArray(self._trace, memory, self._scalar)

    def put(self, *args: Any, **kwargs: Any) -> None:
        _apply(np.put, self, *args, **kwargs)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return _apply(np.clip, self, min, max, out=out)

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return _apply(np.compress, condition, self, *args, **kwargs)

    def fill(self, value: Any) -> None:
        self[...] = value

    def _in_place(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self[...] = _apply(getattr(np, name), self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            if not name.startswith("_") and hasattr(self.__class__, name):
                return getattr(self._concrete(), name)  # a scalar's own, such as `is_integer`
            if not name.startswith("__"):
                self._ask_for_attribute(name)
            kind = f"numpy.{self.__class__.__name__}"
            raise AttributeError(f"{kind!r} object has no attribute {name!r}")
        if name in _IN_PLACE:
            return functools.partial(self._in_place, name)
        if name in ("tolist", "tobytes"):
            return getattr(self._concrete(), name)
        if name in _NO_FUNCTION or not callable(function := vars(np).get(name)):
            raise UnsupportedError(
                f"the array attribute {name!r} cannot be compiled. Use indexing and reshape, or"
                " do this outside the function."
            )
        return functools.partial(_apply, function, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._scalar and (name == "real" or (name == "imag" and self.dtype.kind == "c")):
            getattr(self, name)[...] = value
            return
        if name == "flat":
            self.flat[:] = value
        elif name != "shape" or self._scalar:
            raise UnsupportedError(
                f"setting an array's {name!r} cannot be compiled; use astype or x[...] = value"
            )
        elif self._memory.is_input:
            raise UnsupportedError(
                "the shape of an argument or of a captured array cannot be set, since the caller"
                " would not see it; write x = x.reshape(...)"
            )
        else:
            self._move_to(self.reshape(value)._memory)

    def __pow__(self, other: Any) -> Any:
        if type(other) is int and other == 2 and self.dtype.kind == "b" and not self._scalar:
            return np.square(self)  # NumPy's shortcut gives int8, where `power` gives int64
        return super().__pow__(other)

    def _repeats(self, other: Any) -> bool:
        """Whether `self * other` repeats a sequence, as `[0] * np.int64(2)` does."""
        return self._scalar and type(other) in (list, tuple, str)

    def __mul__(self, other: Any) -> Any:
        return other * operator.index(self) if self._repeats(other) else super().__mul__(other)

    def __rmul__(self, other: Any) -> Any:
        return other * operator.index(self) if self._repeats(other) else super().__rmul__(other)

    def __len__(self) -> int:
        if not self.ndim:
            return len(self._example() if self._scalar else np.zeros(()))  # NumPy's own error
        return specialise(self._memory.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __getitem__(self, key: Any) -> Any:
        return self._trace._get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._trace._set_item(self, key, value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        contents = self._concrete_or_refuse(_advice.NO_ARRAY)
        if not (copy or self._scalar) and self._trace._is_open:  # NumPy would share the memory
            self._trace._aliases.watch_given(contents := watchable_copy(contents), self._memory)
        return np.asarray(contents, dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self._concrete_or_refuse(_advice.BRANCH))

    def __int__(self) -> int:
        return int(self._concrete())

    def __float__(self) -> float:
        return float(self._concrete())

    def __complex__(self) -> complex:
        return complex(self._concrete())

    def __index__(self) -> int:
        return operator.index(self._concrete_or_refuse(_advice.INDEX))

    def __hash__(self) -> int:
        if not self._scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self._concrete())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._concrete()) if digits is None else self.round(digits)


def _is_negation(value: Value) -> bool:
    while isinstance(node := value.node, Check) or (isinstance(node, Map) and node.op is Op.CAST):
        value = node.inputs[0]
    return isinstance(node, Map) and node.op is Op.NEG


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace = next(arg._trace for arg in args if isinstance(arg, TracedArray))
    return trace._call_function(function, args, kwargs)


def lift(trace: Trace, array: Any) -> Any:
    """A new NumPy array as a traced one, so that traced values can index it or be put in it."""
    if type(array) is not np.ndarray or not is_supported(array.dtype):
        return array
    memory = Memory(trace.value(array), ROW_MAJOR if array.flags.c_contiguous else None)
    if array.size <= SMALL:
        memory.constant = array.copy()
        memory.constant.flags.writeable = False
    return TracedArray(trace, memory)


@functools.cache
def is_supported(dtype: np.dtype[Any]) -> bool:
    return any(dtype.name == known.value for known in DType)
