"""`ops.cond` and `ops.loop` for sequences and optionals as well as tensors.

The structure in which two paths meet is known only once both are built. If the first one proves too
narrow, the region is built again.
"""

from collections.abc import Callable, Sequence

from treadle import ModelError, UnsupportedError, ops
from treadle.ir import Index, Value, at_most, holds, maximum, require
from treadle.plugins.onnx._flow._containers import (
    Datum,
    blank,
    rebuilt,
    structure,
    tensors_of,
    widened,
)
from treadle.plugins.onnx._flow._packed import corner


class _TooNarrowError(Exception):
    """A region must be built again, with room for these data."""

    def __init__(self, wider: Sequence[Datum]) -> None:
        self.wider = wider


def _each_widened(data: Sequence[Datum], others: Sequence[Datum]) -> list[Datum]:
    if len(data) != len(others):
        raise ModelError(f"its bodies give {len(data)} values where {len(others)} are needed")
    return list(map(widened, data, others))


def _fitted(data: Sequence[Datum], like: Sequence[Datum]) -> list[Datum]:
    wider = _each_widened(data, like)
    if [*map(structure, wider)] != [*map(structure, like)]:
        raise _TooNarrowError(wider)
    return wider


def _each_rebuilt(like: Sequence[Datum], tensors: Sequence[Value]) -> list[Datum]:
    """Any tensors that are left over come last."""
    remaining = iter(tensors)
    return [*[rebuilt(datum, remaining) for datum in like], *remaining]


def choose(
    condition: Value,
    then: Callable[[], Sequence[Datum]],
    otherwise: Callable[[Sequence[Datum]], Sequence[Datum]],
) -> list[Datum]:
    """`otherwise` is shown the results of `then`, but may not use their values."""
    first: Sequence[Datum] = ()
    second: Sequence[Datum] | None = None

    def build_then() -> list[Value]:
        nonlocal first
        first = then() if second is None else _each_widened(then(), second)
        return [*tensors_of(first)]

    def build_otherwise() -> list[Value]:
        return [*tensors_of(_fitted(otherwise(first), first))]

    while True:
        try:
            tensors = ops.cond(condition, build_then, build_otherwise)
        except _TooNarrowError as error:
            second = error.wider
        else:
            return _each_rebuilt(first, tensors)


def repeat(
    step: Callable[..., tuple[Sequence[Datum], Sequence[Value]]],
    initial: Sequence[Datum],
    trips: Index | None,
    *,
    tested: bool = False,
) -> list[Datum]:
    """`step(counter, *carried)` gives the next carried data, and the tensors to stack."""
    growth: list[list[Index]] = []

    def flat_step(counter: Index, *old: Value) -> list[Value]:
        carried = _each_rebuilt(initial, old)
        following, rows = step(counter, *carried)
        new = [*tensors_of(_fitted(following, carried))]
        shapes = (zip(a.shape, b.shape, strict=True) for a, b in zip(old, new, strict=True))
        growth[:] = [[after - before for before, after in pairs] for pairs in shapes]
        return [*new, *rows]

    if trips is not None and not holds(trips):
        trips = maximum(trips, 0)
    while True:
        first = [*tensors_of(initial)]
        try:
            last = ops.loop(flat_step, first, trips=trips, tested=tested)
            break
        except _TooNarrowError as error:
            initial = _each_widened(initial, error.wider)
    if trips is not None and not tested:
        for k, steps in enumerate(growth):
            last[k] = _with_known_extents(first[k], last[k], steps, trips)
    return _each_rebuilt(initial, last)


def _with_known_extents(first: Value, last: Value, steps: Sequence[Index], trips: Index) -> Value:
    """An extent that grows by a constant in each trip ends as a formula, not a run-time size."""
    shape = [
        start + step * trips if isinstance(step, int) and step > 0 else end
        for start, end, step in zip(first.shape, last.shape, steps, strict=True)
    ]
    return corner(last, shape)


def failing(like: Sequence[Datum], message: str) -> list[Datum]:
    """The results of a branch that fails the call if it is taken.

    A check on their elements would be lost if they had none, so this is a requirement on a size.
    """
    one = ops.run_time_size(ops.size_value(1), "failed")
    require(at_most(one, 0), message)

    def after_the_test(tensor: Value) -> Value:
        return ops.view(ops.expand_dims(tensor, [0]), tensor.shape, lambda axes: (one, *axes))

    blanks = [*map(blank, like)]
    if not [*tensors_of(blanks)]:
        raise UnsupportedError(f"no result could carry this error: {message}")
    return _each_rebuilt(blanks, [*map(after_the_test, tensors_of(blanks))])
