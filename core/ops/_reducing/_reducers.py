"""The standard reducers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, TypeVar

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir import Array, DType, Expr, Literal, Op, Reducer, State, apply

T = TypeVar("T")

_UFUNCS: dict[Op, np.ufunc] = {
    Op.ADD: np.add,
    Op.MUL: np.multiply,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
}


def _neutral(op: Op, dtype: DType) -> Literal:
    op._result([dtype, dtype])
    if op in (Op.ADD, Op.MUL, Op.OR, Op.XOR):
        return Literal(op is Op.MUL, dtype)
    if op is Op.AND:
        return Literal(np.invert(dtype.numpy.type(0)).item(), dtype)
    if op not in (Op.MIN, Op.MAX):
        raise IRError(f"cannot fold {dtype} with {op.text}")
    if dtype.kind == "f":
        return Literal(math.inf if op is Op.MIN else -math.inf, dtype)
    limits = np.iinfo(dtype.numpy)
    return Literal(limits.max if op is Op.MIN else limits.min, dtype)


def _require_accumulator(reducer: Reducer, dtype: DType) -> DType:
    if dtype.accumulator is not dtype:
        raise IRError(
            f"{reducer} cannot accumulate in {dtype}. Cast to {dtype.accumulator} first, as"
            " ops.reduce and ops.scan do."
        )
    return dtype


@attrs.frozen
class Fold(Reducer):
    """Combine elements with `ADD`, `MUL`, `MIN` or `MAX`, or bits with `AND`, `OR` or `XOR`."""

    name: ClassVar[str] = "fold"

    op: Op

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.op, Op):
            raise IRError(f"Fold takes an Op such as Op.ADD, not {self.op!r}")

    def __str__(self) -> str:
        return self.op.text

    def identity(self, dtypes: Sequence[DType]) -> State:
        if len(dtypes) != 1:
            raise IRError(f"{self} takes one array, not {len(dtypes)}")
        if self.op in (Op.ADD, Op.MUL):
            _require_accumulator(self, dtypes[0])
        return (_neutral(self.op, dtypes[0]),)

    def combine(self, left: State, right: State) -> State:
        return (apply(self.op, left[0], right[0]),)

    def evaluate(self, operands: Sequence[Array]) -> Sequence[Array]:
        (array,) = operands
        dtype = DType.of(array.dtype)
        wide = np.float64 if dtype.kind == "f" else array.dtype
        return [_UFUNCS[self.op].reduce(array, -1, wide, initial=_neutral(self.op, dtype).value)]

    def _prefixes(self, operands: Sequence[Array]) -> Sequence[Array]:
        if self.op is not Op.MUL:
            return super()._prefixes(operands)
        with np.errstate(all="ignore"):  # in order, so that nothing overflows after a zero
            return [np.multiply.accumulate(operands[0], -1, operands[0].dtype)]


@attrs.frozen
class ComplexProduct(Reducer):
    """The product of complex numbers, whose two parts are its operands and its outputs."""

    name: ClassVar[str] = "complex-product"

    def identity(self, dtypes: Sequence[DType]) -> State:
        return Literal(1, dtypes[0]), Literal(0, dtypes[1])

    def combine(self, left: State, right: State) -> State:
        (a, b), (c, d) = left, right
        return (
            apply(Op.SUB, apply(Op.MUL, a, c), apply(Op.MUL, b, d)),
            apply(Op.ADD, apply(Op.MUL, a, d), apply(Op.MUL, b, c)),
        )


@attrs.frozen
class ArgExtreme(Reducer):
    """The position of the first least (`MIN`) or greatest (`MAX`) element. NaN beats both."""

    name: ClassVar[str] = "arg-extreme"

    op: Op
    positions: DType = attrs.field(default=DType.INT64, kw_only=True)
    """What holds the position on the way. A narrower type is faster, if the length fits it."""

    def __attrs_post_init__(self) -> None:
        if self.op not in (Op.MIN, Op.MAX):
            raise IRError("ArgExtreme takes Op.MIN or Op.MAX")

    def __str__(self) -> str:
        return f"arg{self.op.text}"

    def identity(self, dtypes: Sequence[DType]) -> State:
        return *Fold(self.op).identity(dtypes), _neutral(Op.MIN, self.positions)

    def lift(self, elements: State, position: Expr) -> State:
        return elements[0], position.cast(self.positions)

    def _absorb(self, state: State, elements: State, position: Expr) -> State:
        (best, here), (x, there) = state, self.lift(elements, position)
        if x.dtype.kind != "f":
            wins = x < best if self.op is Op.MIN else best < x
            return apply(self.op, best, x), apply(Op.SELECT, wins, there, here)
        loses = best <= x if self.op is Op.MIN else x <= best
        keep = loses | apply(Op.NE, best, best)
        return apply(Op.SELECT, keep, best, x), apply(Op.SELECT, keep, here, there)

    def combine(self, left: State, right: State) -> State:
        (a, here), (b, there) = left, right
        wins, ties = (a < b if self.op is Op.MIN else b < a), apply(Op.EQ, a, b)
        if a.dtype.kind == "f":
            a_nan, b_nan = apply(Op.NE, a, a), apply(Op.NE, b, b)
            wins, ties = wins | (a_nan & apply(Op.NOT, b_nan)), ties | (a_nan & b_nan)
        keep = wins | (ties & (here < there))
        return apply(Op.SELECT, keep, a, b), apply(Op.SELECT, keep, here, there)

    def finish(self, state: State) -> State:
        # `_absorb` takes no element that equals the identity. If all do, the first one wins.
        best, position = state
        is_identity = apply(Op.EQ, best, _neutral(self.op, best.dtype))
        return (apply(Op.SELECT, is_identity, 0, position).cast(DType.INT64),)

    def evaluate(self, operands: Sequence[Array]) -> Sequence[Array]:
        if not operands[0].shape[-1]:
            return super().evaluate(operands)
        return [(np.argmin if self.op is Op.MIN else np.argmax)(operands[0], -1)]


def _require_floats(reducer: Reducer, dtypes: Sequence[DType]) -> DType:
    if [dtype.kind for dtype in dtypes] != ["f"]:
        raise IRError(
            f"{reducer.name} takes one array of floats, not {', '.join(map(str, dtypes))}"
        )
    return _require_accumulator(reducer, dtypes[0])


@attrs.frozen
class Welford(Reducer):
    """The mean, the variance and the count, in one pass that cancels no large sums."""

    name: ClassVar[str] = "welford"

    ddof: int = 0
    counts: DType = DType.INT64
    """What holds the count on the way. A narrower type is faster, if the length fits it."""

    def __str__(self) -> str:
        return self.name

    def identity(self, dtypes: Sequence[DType]) -> State:
        zero = Literal(0, _require_floats(self, dtypes))
        return zero, zero, Literal(0, self.counts)

    def lift(self, elements: State, position: Expr) -> State:
        (x,) = elements
        return x, Literal(0, x.dtype), Literal(1, self.counts)

    def _absorb(self, state: State, elements: State, position: Expr) -> State:
        (mean, squares, count), (x,) = state, elements
        delta, share = x - mean, 1 / (count + 1).cast(x.dtype)
        rest = 1 - share
        # Past the first element `rest` is at least a half, so an infinite mean stays infinite.
        near, far = apply(Op.FMA, delta, share, mean), apply(Op.FMA, x, share, mean * rest)
        mean = apply(Op.SELECT, apply(Op.ABS, delta) < math.inf, near, far)
        return mean, apply(Op.FMA, delta, delta * rest, squares), count + 1

    def combine(self, left: State, right: State) -> State:
        (a, a_squares, a_count), (b, b_squares, b_count) = left, right
        count, delta = a_count + b_count, b - a
        share = b_count.cast(a.dtype) / apply(Op.MAX, count, 1).cast(a.dtype)
        # The difference of infinite means is no use; an empty side has mean 0 and weight 0.
        weighted = a * apply(Op.MAX, 1 - share, 1e-30) + b * share
        mean = apply(Op.SELECT, apply(Op.ABS, delta) < math.inf, a + delta * share, weighted)
        between = delta * (delta * (a_count.cast(a.dtype) * share))
        return mean, a_squares + b_squares + between, count

    def finish(self, state: State) -> State:
        mean, squares, count = state
        freedom = apply(Op.MAX, count - self.ddof, 0).cast(mean.dtype)
        squares += mean - mean  # an infinity has no variance
        mean = apply(Op.SELECT, count > 0, mean, math.nan)
        return mean, squares / freedom, count.cast(DType.INT64)

    def evaluate(self, operands: Sequence[Array]) -> Sequence[Array]:
        wide, count = operands[0].astype(np.float64), operands[0].shape[-1]
        mean = wide.sum(-1, keepdims=True) / count
        variance = np.square(wide - mean).sum(-1) / np.float64(max(count - self.ddof, 0))
        return mean[..., 0], variance, np.full(variance.shape, count)


@attrs.frozen
class LogSumExp(Reducer):
    """`log(sum(exp(x)))` in one pass. The sum is kept relative to the greatest element so far."""

    name: ClassVar[str] = "log-sum-exp"

    def __str__(self) -> str:
        return self.name

    def identity(self, dtypes: Sequence[DType]) -> State:
        dtype = _require_floats(self, dtypes)
        return Literal(-math.inf, dtype), Literal(0, dtype)

    def lift(self, elements: State, position: Expr) -> State:
        return elements[0], Literal(1, elements[0].dtype)

    def combine(self, left: State, right: State) -> State:
        (a, a_sum), (b, b_sum) = left, right
        gap = apply(Op.SELECT, apply(Op.EQ, a, b), 0, apply(Op.ABS, a - b))  # also for infinities
        high, low = (apply(Op.SELECT, a < b, *sums) for sums in ((b_sum, a_sum), (a_sum, b_sum)))
        return apply(Op.MAX, a, b), high + low * apply(Op.EXP, -gap)

    def finish(self, state: State) -> State:
        return (state[0] + apply(Op.LOG, state[1]),)

    def evaluate(self, operands: Sequence[Array]) -> Sequence[Array]:
        return [np.logaddexp.reduce(operands[0], -1, np.float64, initial=-np.inf)]


@attrs.frozen
class Together(Reducer):
    """Several reducers in one pass. Operands, states and outputs are theirs, end to end."""

    name: ClassVar[str] = "together"

    reducers: tuple[Reducer, ...]
    dtypes: tuple[tuple[DType, ...], ...]
    """The dtypes of each reducer's operands."""

    def __str__(self) -> str:
        return "+".join(map(str, self.reducers))

    def _deal(self, items: Sequence[T], *, states: bool) -> Iterator[tuple[Reducer, tuple[T, ...]]]:
        supply = iter(items)
        for reducer, dtypes in zip(self.reducers, self.dtypes, strict=True):
            count = len(reducer.identity(dtypes) if states else dtypes)
            yield reducer, tuple(itertools.islice(supply, count))

    def identity(self, dtypes: Sequence[DType]) -> State:
        return sum((r.identity(own) for r, own in self._deal(dtypes, states=False)), ())

    def lift(self, elements: State, position: Expr) -> State:
        return sum((r.lift(own, position) for r, own in self._deal(elements, states=False)), ())

    def combine(self, left: State, right: State) -> State:
        pairs = zip(self._deal(left, states=True), self._deal(right, states=True), strict=True)
        return sum((reducer.combine(a, b) for (reducer, a), (_, b) in pairs), ())

    def _absorb(self, state: State, elements: State, position: Expr) -> State:
        pairs = zip(self._deal(state, states=True), self._deal(elements, states=False), strict=True)
        return sum((reducer._absorb(own, new, position) for (reducer, own), (_, new) in pairs), ())

    def finish(self, state: State) -> State:
        return sum((r.finish(own) for r, own in self._deal(state, states=True)), ())

    def evaluate(self, operands: Sequence[Array]) -> Sequence[Array]:
        return [a for r, own in self._deal(operands, states=False) for a in r.evaluate(own)]
