"""`float(x)`, `int(x)` and `x.item()` of a traced array, which stay in the graph."""

from typing import Any

import numpy as np

from treadle import ops
from treadle._errors import InputError, UnsupportedError
from treadle.array._numbers import RuntimeBool, RuntimeFloat, SymbolicInt
from treadle.array._traced import TracedArray
from treadle.ir import DType, Value


class PythonNumber(TracedArray):
    """It is held in 64 bits, and adapts to the dtype of an array as a Python number does."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return {"f": float, "b": bool}.get(self.dtype.kind, int)

    def _promotes_as(self) -> Any:
        return self.dtype if self.dtype.kind == "b" else self.__class__

    def _as_value(self, dtype: DType) -> Value:
        if self.dtype.kind == "i" and dtype.kind in "iu" and dtype is not DType.INT64:
            raise UnsupportedError(
                f"whether this int fits in {dtype} is not known while tracing; use .astype in"
                " place of int() or .item()"
            )
        return ops.cast(self._value, dtype)

    def _now(self) -> Any:
        return super()._now().item()

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:  # Python rounds 0.15 to 0.1, and NumPy to 0.2
            raise UnsupportedError(
                "Python's rounding to digits cannot be compiled. Use np.round, or round the result"
                " outside the function."
            )
        whole: Any = np.rint(self) if self.dtype.kind == "f" else self
        return to_python(whole, int)


def to_python(array: TracedArray, kind: type[int | float]) -> Any:
    if array._is_known():
        return kind(array._now())
    if array.size != 1:
        raise InputError("only an array of one element can become a Python number")
    value = ops.cast(ops.reshape(array._value, ()), DType.of(kind))
    return PythonNumber(array._trace, value, scalar=True)


def _operator(name: str) -> Any:
    inherited = getattr(TracedArray, name)
    python = (bool, int, float, PythonNumber, RuntimeBool, RuntimeFloat, SymbolicInt)
    keeps_bool = name.endswith(("and__", "or__"))

    def method(self: PythonNumber, *others: Any) -> Any:
        if not all(type(other) in python for other in others):
            return inherited(self, *others)
        if self.dtype.kind == "b" and not keeps_bool:  # True + True is 2
            self = to_python(self, int)
        return PythonNumber(self._trace, inherited(self, *others)._value, scalar=True)

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    setattr(PythonNumber, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(PythonNumber, f"__i{_name}__", _operator(f"__{_name}__"))
    setattr(PythonNumber, f"__r{_name}__", _operator(f"__r{_name}__"))
for _name in "neg pos abs invert eq ne lt le gt ge".split():
    setattr(PythonNumber, f"__{_name}__", _operator(f"__{_name}__"))
