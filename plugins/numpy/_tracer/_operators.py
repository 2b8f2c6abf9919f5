"""Python's operators on a traced array, which ask the other operand as NumPy's do."""

import operator
from collections.abc import Callable
from typing import Any

from numpy.lib.mixins import NDArrayOperatorsMixin

from treadle._errors import UnsupportedError
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._dispatch._operation import watched
from treadle.plugins.numpy._tracer._base import Tracer
from treadle.plugins.numpy._tracer._foreign import has_own_rules, is_proxy

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()
_COMPARISONS = "lt le eq ne gt ge".split()
_DIFFER_ON_SCALARS = {"add": "add", "sub": "subtract", "mul": "multiply"}


class Operators(NDArrayOperatorsMixin):
    """Each one calls its ufunc, unless the other operand has rules of its own."""


def _with_own_rules(array: Any, other: Any, function: Callable[..., Any], ufunc_call: Any) -> Any:
    """`array * matrix` is the matrix's product, for example, and not `np.multiply`."""
    from treadle.plugins.numpy._tracer._host_calls import call_on_host

    if is_proxy(other):
        kind = other.__class__
        defers = not hasattr(kind, "__array_ufunc__") and getattr(kind, "__array_priority__", 0) > 0
        return NotImplemented if defers else ufunc_call(array, other)
    if not array._is_known():
        raise UnsupportedError(_advice.own_rules(type(other)))
    return call_on_host(array._trace, function, (array, other), {})


def _operator(name: str, prefix: str) -> Callable[..., Any]:
    ufunc_call = getattr(NDArrayOperatorsMixin, f"__{prefix}{name}__")
    python = getattr(operator, f"__i{name}__" if prefix == "i" else f"__{name}__")

    def function(array: Any, other: Any) -> Any:
        return python(other, array) if prefix == "r" else python(array, other)

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Tracer) and has_own_rules(other):
            return _with_own_rules(self, other, function, ufunc_call)
        if name in _DIFFER_ON_SCALARS and self._scalar:  # only the operator reports an overflow
            given = (other, self) if prefix == "r" else (self, other)
            title = _DIFFER_ON_SCALARS[name]
            return watched(self._trace, title, python, given, {}, lambda: ufunc_call(self, other))
        return ufunc_call(self, other)

    return method


def _unary_operator(name: str) -> Callable[..., Any]:
    ufunc_call, python = getattr(NDArrayOperatorsMixin, f"__{name}__"), getattr(operator, name)

    def method(self: Any) -> Any:
        if self._scalar and self.dtype.kind in "iu":  # only the operator reports an overflow
            return watched(self._trace, name, python, (self,), {}, lambda: ufunc_call(self))
        return ufunc_call(self)

    return method


for _name in ("neg", "abs"):
    setattr(Operators, f"__{_name}__", _unary_operator(_name))
for _name in _ARITHMETIC:
    for _prefix in ("", "r", "i"):
        setattr(Operators, f"__{_prefix}{_name}__", _operator(_name, _prefix))
for _name in _COMPARISONS:
    setattr(Operators, f"__{_name}__", _operator(_name, ""))
