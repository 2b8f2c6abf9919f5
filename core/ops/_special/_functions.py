"""The special functions, by the names that `scipy.special` has for them."""

import functools
from collections.abc import Callable

from treadle._errors import InputError, UnsupportedError, near_match
from treadle.ir import Value
from treadle.ops._elementwise import cast, widen
from treadle.ops._special import _bessel, _gamma, _normal

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "erfcx": _normal.erfcx,
    "erfinv": _normal.erfinv,
    "erfcinv": _normal.erfcinv,
    "log_ndtr": _normal.log_ndtr,
    "ndtri": _normal.ndtri,
    "gammaln": _gamma.gammaln,
    "psi": _gamma.digamma,
    "polygamma": _gamma.polygamma,
    "zeta": _gamma.zeta,
}
for _order in (0, 1):
    _FUNCTIONS[f"j{_order}"] = functools.partial(_bessel.bessel_j, _order)
    _FUNCTIONS[f"y{_order}"] = functools.partial(_bessel.bessel_y, _order)
    for _kind, _function in (("i", _bessel.bessel_i), ("k", _bessel.bessel_k)):
        _FUNCTIONS[f"{_kind}{_order}"] = functools.partial(_function, _order, scaled=False)
        _FUNCTIONS[f"{_kind}{_order}e"] = functools.partial(_function, _order, scaled=True)


def special(name: str, *operands: Value | int) -> Value:
    """The function of `scipy.special` that has this name, for floats of one dtype.

    There are `erfcx`, `erfinv`, `erfcinv`, `log_ndtr`, `ndtri`, `gammaln`, `psi`, `zeta` of two
    operands, `polygamma` of a Python integer and an array, and the Bessel functions `i0`, `i0e`,
    `j0`, `k0`, `k0e` and `y0`, also of order 1.
    """
    if name not in _FUNCTIONS:
        raise InputError(f"there is no special function {name!r}. {near_match(name, _FUNCTIONS)}")
    last = operands[-1]
    if not isinstance(last, Value) or last.dtype.kind != "f":
        raise UnsupportedError(f"{name} takes an array of real floats")
    wide = (widen(operand) if isinstance(operand, Value) else operand for operand in operands)
    return cast(_FUNCTIONS[name](*wide), last.dtype)
