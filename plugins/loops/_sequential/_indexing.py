"""Turn integers from the data into indices, with as few tests as will do.

`a[i, p]` reaches a kernel as the number `i * m + p` in a flat array, with `p` checked already. Such
a number is still an index here, so it needs no second test, and the race checker can see its row.
"""

import operator
from collections.abc import Callable

from treadle.ir import (
    Access,
    Apply,
    Assert,
    BindIndex,
    Buffer,
    DType,
    Expr,
    Failure,
    Holds,
    Index,
    IndexValue,
    KernelBuilder,
    Literal,
    Load,
    Mask,
    Op,
    Size,
    Statement,
    Var,
    apply,
    extreme,
    maximum,
    nonnegative,
    variables,
    written_buffers,
)
from treadle.plugins.loops._sequential._limits import UNBOUNDED, is_loose

_ARITHMETIC: dict[Op, Callable[[Index, Index], Index]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
}
_OUTSIDE = Failure("an index is out of range for its axis", "IndexError")

Checked = dict[tuple[Expr, Index], Size]
"""The size that stands for a number which has been checked against an extent."""


class IndexingBuilder(KernelBuilder):
    """`known` has the index that each variable is sure to equal. All blocks share it."""

    def __init__(self, known: dict[Expr, Index], checked: Checked) -> None:
        super().__init__("sequential")
        self.known, self.checked = known, checked
        self._outermost = self._block
        self._loaded: dict[Buffer, dict[Access, Expr]] = {}  # outside the loops of any op

    @property
    def block(self) -> list[Statement]:
        return self._block

    def let(self, value: Expr) -> Expr:
        if isinstance(value, Load) and self._block is self._outermost:
            loaded = self._loaded.setdefault(value.access.buffer, {})
            if value.access not in loaded:  # one variable, so that `a[k[i]] += 1` has one test
                loaded[value.access] = super().let(value)
            return loaded[value.access]
        result = super().let(value)
        if (index := self._computed(value)) is not None:
            self.known[result] = index
        return result

    def emit(self, *added: Statement) -> None:
        if self._loaded and self._block is self._outermost:
            for buffer in written_buffers(added):
                self._loaded.pop(buffer, None)
        super().emit(*added)

    def index_of(self, value: Expr) -> Index | None:
        """The index that a variable or a literal is sure to equal."""
        if isinstance(value, Literal) and value.dtype is DType.INT64:
            return int(value.value)
        return self.known.get(value)

    def _computed(self, value: Expr) -> Index | None:
        if isinstance(value, IndexValue) and value.lane is None:
            return value.index
        if not (isinstance(value, Apply) and value.op in _ARITHMETIC):
            return None
        left, right = map(self.index_of, value.operands)
        if left is None or right is None:
            return None
        index = _ARITHMETIC[value.op](left, right)
        ends = extreme(index, False), extreme(index, True)
        return None if any(end is None or is_loose(end) for end in ends) else index

    def index(
        self, value: Expr, extent: Index, mask: Mask = (), *, failure: Failure | None = None
    ) -> Index:
        if (value, extent) in self.checked:
            return self.checked[value, extent]
        known = self.index_of(value)
        if known is not None and nonnegative(known) and nonnegative(extent - 1 - known):
            return known
        if variables(extent):
            return self._index_of_changing_axis(value, extent, mask, failure or _OUTSIDE)
        return super().index(value, extent, mask, failure=failure)

    def _index_of_changing_axis(
        self, value: Expr, extent: Index, mask: Mask, failure: Failure
    ) -> Index:
        """A variable's extent cannot follow a counter, so this spells a `CheckIndex` out."""
        length, place = self.let(IndexValue(extent)), self.let(value.cast(DType.INT64))
        if value.dtype.kind == "i":
            place = self.let(apply(Op.SELECT, place < 0, place + length, place))
        is_inside = self.let((place >= 0) & (place < length))
        self.emit(Assert(is_inside | ~Holds(mask) if mask else is_inside, failure))
        highest = extreme(extent, True)
        var = Var(UNBOUNDED if highest is None else maximum(highest, 1))
        self.emit(BindIndex(var, apply(Op.SELECT, is_inside, place, 0), failure))
        return var + 0
