"""The tracers for float and complex arguments, whose arithmetic each call repeats on the host."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import (
    Array,
    DType,
    TensorType,
    Value,
)
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._introspection._frames import is_handled
from treadle.plugins.numpy._tracer._base import (
    ConcreteValues,
    Known,
    Specialising,
    Trace,
    Tracer,
    can_compute,
)
from treadle.plugins.numpy._tracer._deferred import Deferred
from treadle.plugins.numpy._tracer._journal import is_in_region

DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


def on_host(number: Any) -> Callable[[Known], Any] | None:
    """How a call computes a Python number on the host, or None if it is no such number."""
    if isinstance(number, HostNumber):
        return number._on_host()
    return (lambda _: number) if type(number) in (bool, int, float, complex) else None


def fallible(result: RuntimeFloat) -> Any:
    """The result of arithmetic that may raise an error. A waiting handler must still get that."""
    if is_in_region():
        return _fallible_in_region(result)
    if not is_handled():
        return result
    if result._trace._guard.retrace_reason:  # a trace that may have had effects cannot run again
        return result._concrete()
    try:
        result._is_known()
    except (ArithmeticError, ValueError):
        return result._concrete()  # this raises it again, under a guard on the operands
    result._trace._checks.require_on_host(result._compute)
    return result


def _fallible_in_region(result: RuntimeFloat) -> Any:
    """Each call does the arithmetic before it knows whether the region runs."""
    trace, compute = result._trace, result._compute
    if result._is_known():
        return result
    if not (trace._is_general or trace._guard.retrace_reason):
        trace._has_assumed = True
        trace._checks.require_on_host(compute)
        return result

    def attempt(known: Known) -> Any:
        try:
            return compute(known)
        except (ArithmeticError, ValueError):
            return None

    succeeds = RuntimeBool(trace, lambda known: attempt(known) is not None)
    trace._checks.require(trace.value(succeeds), "Python's arithmetic on a float fails")
    result._compute = lambda known: np.nan if (number := attempt(known)) is None else number
    return result


def float_operator(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: Tracer, other: Any) -> Any:
        left, right = map(on_host, (other, self) if swapped else (self, other))
        if left is None or right is None:
            return NotImplemented
        result = RuntimeFloat(self._trace, Deferred(function, (left, right)))
        if complex in (self.__class__, other.__class__):
            if function in (operator.floordiv, operator.mod):
                return NotImplemented
            operands = (other, self) if swapped else (self, other)
            result = RuntimeComplex(
                self._trace, result._compute, _is_imaginary(function, *operands)
            )
        divides = function in DIVISIONS and (swapped or isinstance(other, Tracer) or not other)
        is_huge = type(other) is int and abs(other) > sys.float_info.max
        return fallible(result) if divides or is_huge or function is operator.pow else result

    return method


def _is_imaginary(function: Any, left: Any, right: Any) -> bool:
    """Whether the result is a real multiple of an imaginary number, as `2j * k / n` is."""
    if function is operator.mul and right.__class__ is complex:
        left, right = right, left
    if function not in (operator.mul, operator.truediv) or right.__class__ is complex:
        return False
    return left._is_imaginary if isinstance(left, RuntimeComplex) else left.real == 0


def is_other_number(operand: Any) -> bool:
    """Whether it is a `Fraction`, a `Decimal` or the like, which would not know a tracer."""
    return isinstance(operand, numbers.Number) and not isinstance(operand, Tracer | np.generic)


def _float_comparison(function: Callable[[Any, Any], Any]) -> Any:
    def method(self: RuntimeFloat, other: Any) -> Any:
        left, right = self._compute, on_host(other)
        if right is None:
            return function(self._concrete(), other) if is_other_number(other) else NotImplemented
        if complex in (self.__class__, other.__class__):
            function(1j, 1j)  # Python's own error, if this asks for an order
        result = RuntimeBool(self._trace, Deferred(function, (left, right)))
        return result._concrete() if result._is_known() else result

    return method


class HostNumber(Tracer):
    """The tracer for a Python number that the host can compute before a program runs."""

    def _on_host(self) -> Callable[[Known], Any] | None:
        raise NotImplementedError

    def _promotes_as(self) -> Any:
        return self.__class__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(self._concrete(), name)

    def __pos__(self) -> Any:
        return self

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self._concrete(), dtype)


class RuntimeFloat(HostNumber):
    """A float argument, or Python arithmetic on some. Each call works it out on the host."""

    __class__ = float  # type: ignore[assignment]

    def __init__(self, trace: Trace, compute: Callable[[Known], Any]) -> None:
        self._trace, self._compute = trace, compute
        self._inputs: dict[DType, Value] = {}
        trace._add_cost(None)

    def _on_host(self) -> Callable[[Known], Any]:
        return self._compute

    def _as_value(self, dtype: DType) -> Value:
        if dtype.kind == "c" and self.__class__ is not complex:
            return ops.cast(self._as_value(dtype.real), dtype)
        compute = self._compute

        def fetch(known: Known) -> Array:
            if type(number := compute(known)) is complex and dtype.kind != "c":
                raise UnsupportedError(_advice.COMPLEX)
            if dtype.kind == "f" and -6e4 < number < 6e4:  # no dtype overflows; errstate is slow
                return np.asarray(number, dtype.numpy)
            with np.errstate(all="ignore"):
                return np.asarray(number, dtype.numpy)

        if dtype not in self._inputs:
            self._inputs[dtype] = self._trace._add_hidden_input(TensorType(dtype, ()), fetch)
        return self._inputs[dtype]

    def _concrete(self) -> Any:
        """The value, if it depends on no float argument. The program is specialised on it."""
        return self._compute(ConcreteValues(self._trace, guarded=True))

    def _is_known(self) -> bool:
        return can_compute(self._trace, self._compute)

    def _for_text(self) -> Any:
        return self._compute(Specialising(self._trace, guarded=True))

    @property
    def real(self) -> RuntimeFloat:
        return self

    def __neg__(self) -> RuntimeFloat:
        return RuntimeFloat(self._trace, Deferred(operator.neg, [self._compute]))

    def __abs__(self) -> RuntimeFloat:
        return RuntimeFloat(self._trace, Deferred(abs, [self._compute]))


class RuntimeBool(RuntimeFloat):
    """A comparison of float arguments. NumPy's functions can take it, but an `if` cannot."""

    __class__ = bool

    def _promotes_as(self) -> Any:
        return np.dtype(bool)


class RuntimeComplex(RuntimeFloat):
    """A complex argument, or Python arithmetic that makes a complex number of float arguments."""

    __class__ = complex  # type: ignore[assignment]

    def __init__(
        self, trace: Trace, compute: Callable[[Known], Any], is_imaginary: bool = False
    ) -> None:
        super().__init__(trace, compute)
        self._is_imaginary = is_imaginary

    def _as_value(self, dtype: DType) -> Value:
        value = super()._as_value(dtype if dtype.kind == "c" else DType.COMPLEX128)
        if self._is_imaginary:  # the factor changes nothing, but spares `exp` the radius
            value = ops.complex(ops.multiply(ops.real(value), 0), ops.imag(value))
        return ops.cast(value, dtype)

    def _derived(self, function: Callable[[Any], Any]) -> RuntimeComplex:
        return RuntimeComplex(self._trace, Deferred(function, [self._compute]), self._is_imaginary)

    @property
    def real(self) -> RuntimeFloat:
        return RuntimeFloat(self._trace, Deferred(operator.attrgetter("real"), [self._compute]))

    @property
    def imag(self) -> RuntimeFloat:
        return RuntimeFloat(self._trace, Deferred(operator.attrgetter("imag"), [self._compute]))

    def conjugate(self) -> RuntimeComplex:
        return self._derived(complex.conjugate)

    def __neg__(self) -> RuntimeComplex:
        return self._derived(operator.neg)

    def __complex__(self) -> complex:
        return complex(self._concrete())


_NOT_WHOLE = {RuntimeFloat, RuntimeComplex}


def use_concrete_value(cls: type[HostNumber], names: str) -> None:
    """Give a tracer for a number the special methods that need its value."""

    def concrete(name: str) -> Callable[..., Any]:
        def method(self: Any, *others: Any) -> Any:
            if name.endswith("pow__") and _NOT_WHOLE & {*map(type, others)}:
                return NotImplemented
            if not all(x._is_known() for x in (self, *others) if isinstance(x, Tracer)):
                in_data = self._trace._to_data(self)
                if hasattr(type(in_data), name):
                    return getattr(in_data, name)(*others)
            if any(isinstance(other, np.ndarray | np.generic) for other in others):
                return NotImplemented
            if cls is RuntimeBool and _NOT_WHOLE & {*map(type, others)}:
                return NotImplemented
            plain = (o._concrete() if isinstance(o, Tracer) else o for o in others)
            if name in ("__pow__", "__rpow__"):  # an int leaves a float exponent to the float
                return pow(*(self._concrete(), *plain)[:: 1 if name == "__pow__" else -1])
            return getattr(self._concrete(), name)(*plain)

        return method

    for name in names.split():
        setattr(cls, f"__{name}__", concrete(f"__{name}__"))


def define_arithmetic(cls: type, names: str, make: Callable[..., Any]) -> None:
    for name in names.split():
        setattr(cls, f"__{name}__", make(getattr(operator, name)))
        setattr(cls, f"__r{name}__", make(getattr(operator, name), swapped=True))


define_arithmetic(RuntimeFloat, "add sub mul truediv floordiv mod pow", float_operator)
for _name in "eq ne lt le gt ge".split():
    setattr(RuntimeFloat, f"__{_name}__", _float_comparison(getattr(operator, _name)))
NEED_VALUE = "float round trunc floor ceil divmod rdivmod"
use_concrete_value(RuntimeFloat, f"{NEED_VALUE} bool int hash")
use_concrete_value(
    RuntimeBool, "index neg pos abs invert and rand or ror xor rxor add radd sub rsub"
)
use_concrete_value(RuntimeBool, "mul rmul mod rmod pow rpow floordiv rfloordiv")
