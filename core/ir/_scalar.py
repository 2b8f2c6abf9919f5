"""The operations on single elements, shared by both IRs: their types and their meaning."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle._errors import IRError
from treadle.ir._types import Array, DType


def _truncating_divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _erfc(x: Array) -> Any:
    return np.vectorize(math.erfc, otypes=[np.float64])(x)


def _scale(a: Array, b: Array) -> Any:
    exponent = np.floor(b.astype(np.float64)).clip(-1e4, 1e4).astype("i")
    return np.ldexp(a.astype(np.float64), exponent)


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind != "i":
        return np.power(a, b)
    return np.where((b >= 0) | (np.abs(a) == 1), np.power(a, np.where(b < 0, b & 1, b)), 0)


def _minimum(a: Array, b: Array) -> Any:
    return np.where(a == b, a, np.minimum(a, b))


def _maximum(a: Array, b: Array) -> Any:
    return np.where(a == b, a, np.maximum(a, b))


def _multiply_add(a: Array, b: Array, c: Array) -> Any:
    return a.astype(np.float64) * b + c if a.dtype.kind not in "iu" else a * b + c


def _truncated(x: Array, dtype: DType) -> Array:
    """NumPy's own answer outside the range depends on the processor and on the array's length."""
    size, wide = max(4, dtype.itemsize), x.astype(np.float64)
    limit = 2.0 ** (8 * size - 1)
    if dtype.kind == "u" and dtype.itemsize == size:
        whole = np.trunc(wide)
        wide = np.where(whole >= 2 * limit, 0, np.where(whole >= limit, whole - 2 * limit, whole))
    return np.where(np.abs(wide) < limit, wide, -limit).astype(f"i{size}").astype(dtype.numpy)


class Op(enum.Enum):
    """An operation on single elements.

    Integers wrap, and an integer division by zero gives zero. So does a negative power of any
    integer but 1 and -1. `MIN` and `MAX` pass NaN on, and of two zeros they give the first.
    `SCALE` is `a * 2**floor(b)`, rounded once. It gives NaN for a NaN in both, and otherwise
    needs a finite `b`.
    `FMA` may round once or twice; no other operations are ever contracted.
    `CAST` of a float to an integer truncates. What does not fit `int32` or `int64`, NaN included,
    gives the least of that type. A narrower type wraps the `int32`. `uint32` and `uint64` wrap the
    signed result, except that they keep what they can hold, and give zero for anything greater.
    """

    ADD = "add", 2, "iuf", np.add
    SUB = "sub", 2, "iuf", np.subtract
    MUL = "mul", 2, "iuf", np.multiply
    DIV = "div", 2, "f", np.divide
    FMA = "fma", 3, "iuf", _multiply_add
    FLOOR_DIV = "floor_div", 2, "iuf", np.floor_divide
    FLOOR_MOD = "floor_mod", 2, "iuf", np.remainder
    TRUNC_DIV = "trunc_div", 2, "iu", _truncating_divide
    FMOD = "fmod", 2, "f", np.fmod
    POW = "pow", 2, "iuf", _power
    MIN = "min", 2, "iuf", _minimum
    MAX = "max", 2, "iuf", _maximum
    NEG = "neg", 1, "iuf", np.negative
    ABS = "abs", 1, "iuf", np.abs
    SQRT = "sqrt", 1, "f", np.sqrt
    EXP = "exp", 1, "f", np.exp
    EXPM1 = "expm1", 1, "f", np.expm1
    LOG = "log", 1, "f", np.log
    LOG1P = "log1p", 1, "f", np.log1p
    TANH = "tanh", 1, "f", np.tanh
    ERF = "erf", 1, "f", _erf
    SIN = "sin", 1, "f", np.sin
    COS = "cos", 1, "f", np.cos
    TAN = "tan", 1, "f", np.tan
    ASIN = "asin", 1, "f", np.arcsin
    ACOS = "acos", 1, "f", np.arccos
    ATAN = "atan", 1, "f", np.arctan
    SINH = "sinh", 1, "f", np.sinh
    COSH = "cosh", 1, "f", np.cosh
    ASINH = "asinh", 1, "f", np.arcsinh
    ACOSH = "acosh", 1, "f", np.arccosh
    ATANH = "atanh", 1, "f", np.arctanh
    EXP2 = "exp2", 1, "f", np.exp2
    LOG2 = "log2", 1, "f", np.log2
    LOG10 = "log10", 1, "f", np.log10
    CBRT = "cbrt", 1, "f", np.cbrt
    ERFC = "erfc", 1, "f", _erfc
    ATAN2 = "atan2", 2, "f", np.arctan2
    HYPOT = "hypot", 2, "f", np.hypot
    SCALE = "scale", 2, "f", _scale
    FLOOR = "floor", 1, "f", np.floor
    CEIL = "ceil", 1, "f", np.ceil
    RINT = "rint", 1, "f", np.rint
    EQ = "eq", 2, "biuf", np.equal
    NE = "ne", 2, "biuf", np.not_equal
    LT = "lt", 2, "iuf", np.less
    LE = "le", 2, "iuf", np.less_equal
    AND = "and", 2, "biu", np.bitwise_and
    OR = "or", 2, "biu", np.bitwise_or
    XOR = "xor", 2, "biu", np.bitwise_xor
    NOT = "not", 1, "biu", np.invert
    SHL = "shl", 2, "iu", np.left_shift
    SHR = "shr", 2, "iu", np.right_shift
    SELECT = "select", 3, "biuf", np.where
    CAST = "cast", 1, "biuf", np.asarray
    BITCAST = "bitcast", 1, "iuf", np.asarray

    def __init__(self, text: str, arity: int, kinds: str, function: Callable[..., Any]) -> None:
        self.text = text
        """Its name in IR text."""
        self.kinds = kinds
        """The NumPy kinds of dtype that it takes: some of `biuf`."""
        self._arity, self._function = arity, function

    def _result(self, operands: Sequence[DType], target: DType | None = None) -> DType:
        """The dtype of the result. Only the two casts use `target`."""
        if len(operands) != self._arity:
            raise IRError(f"{self.text} takes {self._arity} operands, not {len(operands)}")
        data = operands[1:] if self is Op.SELECT else operands
        dtype = data[0]
        if (
            dtype.kind not in self.kinds
            or any(other is not dtype for other in data)
            or (self is Op.SELECT and operands[0] is not DType.BOOL)
        ):
            raise IRError(f"{self.text} cannot take {', '.join(map(str, operands))}")
        if self not in (Op.CAST, Op.BITCAST):
            return DType.BOOL if self in (Op.EQ, Op.NE, Op.LT, Op.LE) else dtype
        if (
            target is None
            or target.kind == "c"
            or (self is Op.BITCAST and (target.itemsize != dtype.itemsize or target is DType.BOOL))
        ):
            raise IRError(f"cannot {self.text} {dtype} to {target}")
        return target

    def evaluate(self, operands: Sequence[Array], dtype: DType) -> Array:
        """The result according to NumPy."""
        with np.errstate(all="ignore"):
            result = np.asarray(self._function(*operands))
            if self is Op.CAST and dtype.kind in "iu" and result.dtype.kind not in "biu":
                return _truncated(result, dtype)
            return result.view(dtype.numpy) if self is Op.BITCAST else result.astype(dtype.numpy)
