"""Kernel IR expressions: typed scalars and vectors, buffers, and accesses to them."""

from __future__ import annotations

import enum
from typing import TypeAlias

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir._fields import READ, UNHASHED, Binder
from treadle.ir._indices._addressing import Mask, Shape, flatten, plain_mask
from treadle.ir._indices._index import Index, Symbolic, Var, product
from treadle.ir._indices._interception import interceptable, interceptor, with_intercepted_hash
from treadle.ir._scalar import Op
from treadle.ir._types import DType


class Space(enum.Enum):
    """Who can see a buffer: every thread, the threads of one group, or one thread."""

    GLOBAL = "global"
    LOCAL = "local"
    PRIVATE = "private"


@attrs.frozen(eq=False)
class Buffer(Binder):
    """A row-major array. Distinct buffers of one kernel never overlap if either is written.

    `buffer[i, j]` is an `Access`.
    """

    dtype: DType
    shape: Shape
    space: Space = Space.GLOBAL
    label: str = attrs.field(default="", metadata=UNHASHED)

    @property
    def size(self) -> Index:
        return product(self.shape)

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Access:
        listed = indices if isinstance(indices, tuple) else (indices,)
        for index in listed:
            if not isinstance(index, int | Symbolic):
                is_value = isinstance(index, Expr)
                hint = "; the builder's 'index' makes one of a value" if is_value else ""
                raise IRError(f"{type(index).__name__} is not an index{hint}")
        if len(listed) != len(self.shape):
            raise IRError(f"{self.label!r} of rank {len(self.shape)} gets {len(listed)} indices")
        return Access(self, listed)


@attrs.frozen(eq=False, unsafe_hash=True)
class Access:
    """An element of a buffer, touched only where `mask` holds.

    With a `lane` it is a vector: one element for each value of that variable, which the indices
    and the mask may use. `x[16*i + lane]` is contiguous, and `x[lane, i]` is a gather.
    """

    buffer: Buffer
    indices: tuple[Index, ...]
    mask: Mask = attrs.field(default=(), converter=plain_mask)
    lane: Var | None = None

    __bool__ = interceptable("bool", True)

    def __eq__(self, other: object) -> bool:
        if type(other) is not Access:
            if ask := interceptor.get():
                ask("==", self, other)
            return NotImplemented
        mine = self.buffer, self.indices, self.mask, self.lane
        return mine == (other.buffer, other.indices, other.mask, other.lane)

    @property
    def offset(self) -> Index:
        return flatten(self.indices, self.buffer.shape)

    @property
    def lanes(self) -> int:
        return _lane_count(self.lane)


def _lane_count(lane: Var | None) -> int:
    if lane is None:
        return 1
    if not isinstance(lane.extent, int):
        raise IRError("a vector needs a constant number of lanes")
    return lane.extent


@with_intercepted_hash
class Expr:
    """A scalar or a vector. Beside a vector, a scalar stands for itself in every lane.

    It takes the operators `+ - * /`, `< <= > >=`, `& | ~` and `abs`.
    """

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def lanes(self) -> int:
        return 1

    def __add__(self, other: Operand) -> Expr:
        return apply(Op.ADD, self, other)

    def __sub__(self, other: Operand) -> Expr:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply(Op.MUL, self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply(Op.DIV, other, self)

    def __and__(self, other: Operand) -> Expr:
        return apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply(Op.OR, self, other)

    def __lt__(self, other: Operand) -> Expr:
        return apply(Op.LT, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply(Op.LT, other, self)

    def __le__(self, other: Operand) -> Expr:
        return apply(Op.LE, self, other)

    def __ge__(self, other: Operand) -> Expr:
        return apply(Op.LE, other, self)

    def __neg__(self) -> Expr:
        return apply(Op.NEG, self)

    def __abs__(self) -> Expr:
        return apply(Op.ABS, self)

    def __invert__(self) -> Expr:
        return apply(Op.NOT, self)

    def __bool__(self) -> bool:
        raise IRError(
            "Python cannot branch on a value of a kernel. Use apply(Op.SELECT, ...), Op.MIN or"
            " Op.MAX, or the builder's 'when'."
        )

    __eq__ = interceptable("==", NotImplemented)  # otherwise Python compares identities
    __hash__ = object.__hash__
    __radd__ = __add__
    __rmul__ = __mul__

    def cast(self, dtype: DType) -> Expr:
        """The value converted by `Op.CAST`."""
        return self if dtype is self.dtype else Apply(Op.CAST, (self,), dtype)

    def bitcast(self, dtype: DType) -> Expr:
        """The same bits as another dtype of the same width."""
        return self if dtype is self.dtype else Apply(Op.BITCAST, (self,), dtype)


Operand: TypeAlias = Expr | Index | float
"""A value of a kernel, or an index or a number that is converted to one."""
_NO_OVERFLOW = 65504  # the largest float16


@attrs.frozen(eq=False)
class Literal(Expr):
    """A scalar constant, rounded to its dtype."""

    value: bool | int | float
    dtype: DType

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.dtype, DType):
            raise IRError(f"a literal needs a DType such as DType.FLOAT32, not {self.dtype!r}")
        if type(self.value) in (int, float) and abs(self.value) < _NO_OVERFLOW:
            rounded = self.dtype.numpy.type(self.value)
        else:
            with np.errstate(over="ignore"):
                rounded = self.dtype.numpy.type(self.value)
        object.__setattr__(self, "value", rounded.item())


@attrs.frozen(eq=False)
class Temp(Expr, Binder):
    """A variable of one thread. `Let` declares it and `Assign` changes it."""

    dtype: DType
    lanes: int = 1


@attrs.frozen(eq=False)
class Apply(Expr):
    """An operation, lane by lane."""

    op: Op
    operands: tuple[Expr, ...]
    dtype: DType

    @property
    def lanes(self) -> int:
        return max([operand.lanes for operand in self.operands])


@attrs.frozen(eq=False)
class Load(Expr):
    """The contents of an access, and zero where its mask fails."""

    access: Access = attrs.field(metadata=READ)

    @property
    def dtype(self) -> DType:
        return self.access.buffer.dtype

    @property
    def lanes(self) -> int:
        return self.access.lanes


@attrs.frozen(eq=False)
class IndexValue(Expr):
    """An index as an int64, for each value of `lane` if there is one."""

    index: Index
    lane: Var | None = None

    @property
    def dtype(self) -> DType:
        return DType.INT64

    @property
    def lanes(self) -> int:
        return _lane_count(self.lane)


@attrs.frozen(eq=False)
class Holds(Expr):
    """Whether a mask holds, for each value of `lane` if there is one."""

    mask: Mask = attrs.field(converter=plain_mask)
    lane: Var | None = None

    @property
    def dtype(self) -> DType:
        return DType.BOOL

    @property
    def lanes(self) -> int:
        return _lane_count(self.lane)


@attrs.frozen(eq=False)
class Permute(Expr):
    """The chosen lanes of a vector. Choosing one gives a scalar."""

    vector: Expr
    choice: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.vector.dtype

    @property
    def lanes(self) -> int:
        return len(self.choice)


SUBGROUP = 32
"""How many threads take part in a `Shuffle` or an `Mma`."""


@attrs.frozen(eq=False)
class Shuffle(Expr):
    """The scalar that another thread has: the one whose number differs in the bit `distance`.

    `distance` is a power of two below `SUBGROUP`, which must divide the threads of a group.
    Like a barrier, it must be reached by all of them; unlike one, it orders no memory.
    """

    value: Expr
    distance: int

    @property
    def dtype(self) -> DType:
        return self.value.dtype


def apply(op: Op, *operands: Operand) -> Expr:
    """Apply an operation. Numbers and indices take the dtype of the other operands."""
    data = operands[1:] if op is Op.SELECT else operands
    dtype = next((operand.dtype for operand in data if isinstance(operand, Expr)), None)
    if dtype is None:
        raise IRError(f"{op.text} needs an operand with a dtype")
    # `a == b` compares objects. Its answer must not pass for a value of the kernel.
    suspects = operands
    if dtype is DType.BOOL and op not in (Op.AND, Op.OR):  # here True and False are plain data
        suspects = operands[:1] if op is Op.SELECT else ()
    if any(type(operand) is bool for operand in suspects):
        raise IRError(
            f"{op.text} got a Python bool. For == and != on values, apply Op.EQ or Op.NE."
        )
    typed = tuple(as_expr(operand, dtype) for operand in operands)
    return Apply(op, typed, op._result([operand.dtype for operand in typed]))


def as_expr(operand: Operand, dtype: DType) -> Expr:
    """The operand, with `dtype` if it is a number or an index."""
    if isinstance(operand, Expr):
        return operand
    if isinstance(operand, Symbolic):
        return IndexValue(operand).cast(dtype)
    is_bfloat16 = isinstance(operand, np.generic) and operand.dtype.name == "bfloat16"
    if not isinstance(operand, int | float | np.number | np.bool_) and not is_bfloat16:
        hint = "; load it first" if isinstance(operand, Access) else ""
        raise IRError(f"{type(operand).__name__} is not a value of a kernel{hint}")
    if dtype.kind != "f" and not float(operand).is_integer():
        raise IRError(f"{operand} is not of type {dtype}; cast the other operand to a float")
    return Literal(operand, dtype)
