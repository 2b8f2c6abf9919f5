"""`float(x)`, `int(x)` and `x.item()` of a traced array, which stay in the graph.

They are held in 64 bits. Wherever Python's numbers would then differ from NumPy's, by growing or
by raising an error, the program has a run-time check. `_python_ints.py` has the ints' arithmetic.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle import InputError, UnsupportedError, ops
from treadle.ir import DType, Mask, Value
from treadle.plugins.numpy._introspection._frames import is_handled, is_ours
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace, Tracer, peeked
from treadle.plugins.numpy._tracer._floats import (
    DIVISIONS,
    RuntimeBool,
    RuntimeComplex,
    RuntimeFloat,
)
from treadle.plugins.numpy._tracer._scalars import _python_ints
from treadle.plugins.numpy._tracer._scalars._python_ints import TOO_LARGE, Whole
from treadle.plugins.numpy._tracer._sizes import SymbolicInt

_WHY = "Python needs the value of a number from an array"
_EXACT_IN_FLOAT = 2**53
_BITWISE = (operator.and_, operator.or_, operator.xor)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_Condition = tuple[Any, str, type[Exception]]  # what must hold, the problem if not, and its error


class _NotOneNumberError(InputError, TypeError):
    """NumPy raises a `TypeError` for `float(x)`, and a `ValueError` for `x.item()`."""


class PythonNumber(TracedArray):
    """The tracer for a Python number from an array. It adapts to the dtype of other arrays."""

    _implies: tuple[Mask, Mask] = (), ()
    """For a comparison of sizes, what holds if it is false, and what if it is true."""
    _whole: Whole | None = None
    """For an int, what is known of it beyond its dtype."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return {"f": float, "b": bool, "c": complex}.get(self.dtype.kind, int)

    def _promotes_as(self) -> Any:
        return self.dtype if self.dtype.kind == "b" else self.__class__

    def _as_value(self, dtype: DType) -> Value:
        value = self._value
        if dtype.kind in "iu" and self.dtype.kind != "b" and not self._surely_fits(dtype):
            limits, number = np.iinfo(dtype.numpy), TracedArray(self._trace, value)
            with self._trace._operation():
                fits = (number >= limits.min) & (number < limits.max + 1)
            problem = f"a Python {self.__class__.__name__} does not fit in {dtype}"
            value = self._trace._checks.checked(value, fits._value, problem, OverflowError)
        return ops.cast(value, dtype)

    def _surely_fits(self, dtype: DType) -> bool:
        return self.dtype.kind in "iu" and whole_of(self._trace, self).fits(dtype.numpy)

    def _concrete(self) -> Any:
        return super()._concrete().item()

    def _peek(self, why: str) -> Any:
        return super()._peek(why).item()

    def __getattribute__(self, name: str) -> Any:
        """Treadle uses it as an array, but to the function it is only a number."""
        if not name.startswith("_") and not is_ours(sys._getframe(1)):
            getattr(self._example(), name)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if not is_ours(sys._getframe(1)):
            getattr(self._example(), name)
        return super().__getattr__(name)

    def __getitem__(self, key: Any) -> Any:
        if not is_ours(sys._getframe(1)):
            raise TypeError(f"{self.__class__.__name__!r} object is not subscriptable")
        return super().__getitem__(key)

    def _part(self, part: Callable[[Value], Value]) -> Any:
        return PythonNumber(self._trace, part(self._value), scalar=True)

    def conjugate(self) -> Any:
        return self._part(ops.conjugate)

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
        with self._trace._operation():
            whole: Any = np.rint(self) if self.dtype.kind == "f" else self
        return to_python(whole, int)


def to_python(array: TracedArray, kind: type) -> Any:
    trace = array._trace
    if array._is_known():
        return kind(array._concrete())
    if array.size != 1:
        raise _NotOneNumberError("only an array of one element can become a Python number")
    if array.dtype.kind == "c" and kind in (int, float):
        kind(
            array._example() if array._scalar else np.zeros((), array.dtype)
        )  # Python's own error, or NumPy's warning
        return to_python(array.real, kind)
    number = TracedArray(trace, ops.reshape(array._value, ()), scalar=True)
    with trace._operation():
        conditions = list(_conversion_conditions(number)) if kind is int else []
    if trace._is_exact or (conditions and _must_fail_now(trace)):
        return kind(number._peek(_WHY))
    if kind is int and number.dtype.kind in "biu":
        return python_int(trace, whole_of(trace, number))
    return checked_number(trace, ops.cast(number._value, DType.of(kind)), conditions)


def to_data(trace: Trace, number: Any) -> PythonNumber:
    """Any of Python's numbers, traced or not, as one that the program holds."""
    if type(number) is PythonNumber:
        return number
    if number.__class__ is int:
        return python_int(trace, whole_of(trace, number))
    return PythonNumber(trace, trace.value(number, number.__class__), scalar=True)


def whole_of(trace: Trace, number: Any) -> Whole:
    """An integer or a bool of any kind, with the bounds that are known of it."""
    if type(number) is SymbolicInt:
        return Whole.of_index(trace, number._index)
    if not isinstance(number, Tracer):
        return Whole.of_constant(int(number))
    if type(number) is PythonNumber and number._whole:
        return number._whole
    value = number._value if isinstance(number, TracedArray) else trace.value(number)
    return Whole.of_value(trace, value)


def python_int(trace: Trace, whole: Whole) -> PythonNumber:
    number = PythonNumber(trace, trace.value(whole.exact, whole.dtype), scalar=True)
    vars(number)["_whole"] = whole
    return number


def _conversion_conditions(number: Any) -> Iterator[_Condition]:
    if number.dtype.kind not in "biu":
        # A kernel then makes only this one test of a number that passes it.
        fits = abs(number.astype(np.promote_types(number.dtype, np.float32))) < 2.0**63
        yield fits | ~np.isnan(number), "cannot convert float NaN to integer", ValueError
        yield fits | ~np.isinf(number), "cannot convert float infinity to integer", OverflowError
        yield fits | ~np.isfinite(number), TOO_LARGE, ValueError


def _must_fail_now(trace: Trace) -> bool:
    """A trace that may have had effects cannot run again, so a handler gets its error at once."""
    return bool(trace._guard.retrace_reason) and is_handled()


def checked_number(trace: Trace, value: Value, conditions: list[_Condition]) -> PythonNumber:
    for holds, problem, error in conditions:
        value = trace._checks.checked(value, trace.value(holds), problem, error)
    return PythonNumber(trace, value, scalar=True)


def _is_int(number: Any) -> bool:
    return type(number) is int or (isinstance(number, TracedArray) and number.dtype.kind in "iu")


def _conditions(function: Any, operands: list[Any], result: Any) -> Iterator[_Condition]:
    """Those under which NumPy's result is Python's."""
    left, right = operands[0], operands[-1]
    if function in DIVISIONS:
        yield right != 0, "division by zero", ZeroDivisionError
    if function in _COMPARISONS and _is_int(left) != _is_int(right):
        whole, real = (left, right) if _is_int(left) else (right, left)
        if not (type(real) is float and abs(real) < _EXACT_IN_FLOAT):
            fits = (whole <= _EXACT_IN_FLOAT) & (whole >= -_EXACT_IN_FLOAT)
            yield fits, "an int is compared with a float, and has more than 53 bits", ValueError
    if function is operator.pow:
        is_inherited = np.isnan(left) | np.isnan(right) | (left == np.inf)
        problem = "a power overflows, divides by zero or is complex"
        yield np.isfinite(result) | is_inherited, problem, ValueError


def _in_64_bits(trace: Trace, number: Any, keeps_bool: bool) -> Any:
    """An operand whose operators are NumPy's. Constants stay, so that checks on them fold."""
    kind = int if number.__class__ is bool and not keeps_bool else number.__class__  # True + True
    if not isinstance(number, Tracer):
        return kind(number)
    if kind is int:
        return whole_of(trace, number).exact
    return TracedArray(trace, trace.value(number, kind), scalar=True)


def _gives_int(function: Any, operands: tuple[Any, ...]) -> bool:
    kinds = {number.__class__ for number in operands}
    if function is operator.pow and type(operands[1]) is int and operands[1] < 0:
        return False
    if function in (*_COMPARISONS, operator.truediv) or (function in _BITWISE and kinds == {bool}):
        return False
    return kinds <= {bool, int}


def _apply(trace: Trace, function: Callable[..., Any], given: tuple[Any, ...]) -> Any:
    def in_python() -> Any:
        return function(*(peeked(number, _WHY) for number in given))

    if any(number.__class__ is complex for number in given):
        function(*(number.__class__(1) for number in given))  # Python's own error for `<` or `%`
    if function in _COMPARISONS and not trace._is_exact:  # the check for 53 bits covers it
        given = tuple(float(x) if type(x) is int and 2**64 < abs(x) < 1e308 else x for x in given)
    is_huge = any(type(number) is int and not -(2**63) <= number <= 2**64 for number in given)
    if trace._is_exact or (is_huge and not _gives_int(function, given)) or len(given) > 2:
        return in_python()
    if _gives_int(function, given):
        if _must_fail_now(trace):
            return in_python()
        with trace._operation():
            wholes = [whole_of(trace, number) for number in given]
            return python_int(trace, _python_ints.apply(trace, function, wholes))
    with trace._operation():
        operands = [_in_64_bits(trace, number, function in _BITWISE) for number in given]
        if function is operator.pow and type(operands[1]) is int and operands[1] < 0:
            operands[1] = float(operands[1])
        result = function(*operands)
        conditions = [c for c in _conditions(function, operands, result) if c[0] is not True]
    if conditions and _must_fail_now(trace):
        return in_python()
    return checked_number(trace, result._value, conditions)


def _operator(name: str, *, swapped: bool = False) -> Any:
    function = getattr(operator, f"__{name}__")
    inherited = getattr(TracedArray, f"__r{name}__" if swapped else f"__{name}__")
    traced = (PythonNumber, RuntimeBool, RuntimeComplex, RuntimeFloat, SymbolicInt)
    python = (bool, int, float, complex, *traced)

    def method(self: PythonNumber, *others: Any) -> Any:
        if name in ("eq", "ne") and isinstance(others[0], str | Sequence | None):
            return NotImplemented
        if any(hasattr(type(other), "_by_kind") for other in others):
            return NotImplemented  # the data decides that number's type
        if not all(type(other) in python for other in others):
            return inherited(self, *others)
        operands = (*others, self) if swapped else (self, *others)
        return _apply(self._trace, pow if len(others) == 2 else function, operands)

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    setattr(PythonNumber, f"__{_name}__", _operator(_name))
    setattr(PythonNumber, f"__i{_name}__", _operator(_name))
    setattr(PythonNumber, f"__r{_name}__", _operator(_name, swapped=True))
for _name in "neg pos abs invert eq ne lt le gt ge".split():
    setattr(PythonNumber, f"__{_name}__", _operator(_name))
