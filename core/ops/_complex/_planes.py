"""The real and imaginary parts of complex values, with operators so that formulas read well."""

from __future__ import annotations

from typing import NamedTuple

import attrs
import numpy as np

from treadle.ir import Complex, Constant, DType, Map, Op, Parts, TensorType, Value, View
from treadle.ops._views import broadcast_to

_DEPTH = 12  # how far back a formula looks for a factor of zero


@attrs.frozen(eq=False)
class Plane:
    """A real or boolean value. The operands of an operator have one shape, or are numbers."""

    value: Value

    def like(self, other: Plane | float) -> Plane:
        """A number as a plane of this type. A plane is returned as it is."""
        if isinstance(other, Plane):
            return other
        dtype = self.value.dtype
        data = np.asarray(other, dtype.numpy).tobytes()
        return Plane(broadcast_to(Constant(TensorType(dtype, ()), data).output(), self.value.shape))

    def map(self, op: Op, *others: Plane | float) -> Plane:
        return Plane(Map(op, (self.value, *(self.like(other).value for other in others))).output())

    def cast(self, dtype: DType, op: Op = Op.CAST) -> Plane:
        return self if self.value.dtype is dtype else Plane(Map(op, (self.value,), dtype).output())

    def __add__(self, other: Plane | float) -> Plane:
        return self.map(Op.ADD, other)

    def __sub__(self, other: Plane | float) -> Plane:
        return self.map(Op.SUB, other)

    def __rsub__(self, other: float) -> Plane:
        return self.like(other) - self

    def __mul__(self, other: Plane | float) -> Plane:
        return self.map(Op.MUL, other)

    def __truediv__(self, other: Plane | float) -> Plane:
        return self.map(Op.DIV, other)

    def __rtruediv__(self, other: float) -> Plane:
        return self.like(other) / self

    def __neg__(self) -> Plane:
        return self.map(Op.NEG)

    def __abs__(self) -> Plane:
        return self.map(Op.ABS)

    def __lt__(self, other: Plane | float) -> Plane:
        return self.map(Op.LT, other)

    def __gt__(self, other: Plane | float) -> Plane:
        return self.like(other) < self

    def __and__(self, other: Plane) -> Plane:
        return self.map(Op.AND, other)

    def __or__(self, other: Plane) -> Plane:
        return self.map(Op.OR, other)

    def __invert__(self) -> Plane:
        return self.map(Op.NOT)

    def equals(self, other: Plane | float) -> Plane:
        return self.map(Op.EQ, other)

    def is_nan(self) -> Plane:
        return self.map(Op.NE, self)

    def choose(self, if_true: Plane | float, if_false: Plane) -> Plane:
        """`numpy.where`, with this plane as the condition."""
        return self.map(Op.SELECT, if_false.like(if_true), if_false)

    def with_sign_of(self, other: Plane) -> Plane:
        """`numpy.copysign`, for a plane that is not negative."""
        bits = other.cast(DType(f"int{8 * other.value.dtype.itemsize}"), Op.BITCAST)
        return (bits < 0).choose(-self, self)

    @property
    def is_double(self) -> bool:
        return self.value.dtype is DType.FLOAT64

    @property
    def number(self) -> float | None:
        """What every element is, if that is plain to see."""
        node = self.value.node
        if isinstance(node, Map) and node.op is Op.CAST:
            inner = Plane(node.operands[0]).number
            if inner is None or self.value.dtype.kind != "f":
                return None
            with np.errstate(over="ignore"):
                return float(np.asarray(inner, self.value.dtype.numpy))
        if isinstance(node, View) and not node.mask:
            return Plane(node.source).number
        return node.array.item() if isinstance(node, Constant) and node.type.size == 1 else None

    def vanishes(self, depth: int = _DEPTH) -> bool:
        """Whether every element is a zero or NaN, as the real part of `1j * x` is."""
        node = self.value.node
        if isinstance(node, Constant) or not depth:
            return self.number == 0
        operands = (Plane(value).vanishes(depth - 1) for value in node.inputs)
        if isinstance(node, View):
            return next(operands)
        if not isinstance(node, Map) or node.inputs[0].dtype.kind == "b":
            return False
        if node.op is Op.FMA:
            left, right, addend = operands
            return (left or right) and addend
        if node.op is Op.MUL:
            return any(operands)
        if node.op is Op.DIV:
            return next(operands)
        keeps_zeros = node.op in (Op.ADD, Op.SUB, Op.NEG, Op.CAST) and self.value.dtype.kind == "f"
        return keeps_zeros and all(operands)


class Pair(NamedTuple):
    """A complex value as its two planes."""

    re: Plane
    im: Plane

    @classmethod
    def of(cls, value: Value) -> Pair:
        return cls(*map(Plane, split(value)))

    @property
    def value(self) -> Value:
        return Complex(self.re.value, self.im.value).output()

    @property
    def swapped(self) -> Pair:
        return Pair(self.im, self.re)

    def like(self, number: complex) -> Pair:
        return Pair(self.re.like(number.real), self.re.like(number.imag))

    def unless(self, condition: Plane, other: Pair) -> Pair:
        """`other` where the condition holds, and this pair elsewhere."""
        return Pair(condition.choose(other.re, self.re), condition.choose(other.im, self.im))


def split(value: Value) -> tuple[Value, ...]:
    """The two parts of a complex value. It looks through a view, to keep constants in sight."""
    node = value.node
    if isinstance(node, Complex):
        return node.real, node.imag
    if isinstance(node, Constant):
        type_ = TensorType(value.dtype.real, value.shape)
        return tuple(
            Constant(type_, p.tobytes()).output() for p in (node.array.real, node.array.imag)
        )
    if isinstance(node, View) and isinstance(node.source.node, Complex | Constant):
        return tuple(node.with_inputs([part]).output() for part in split(node.source))
    return Parts(value).outputs
