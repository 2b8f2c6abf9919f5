"""Sort along an axis, or pick the elements that a sort would put in some places."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir import (
    Array,
    Composite,
    DType,
    Op,
    Size,
    TensorType,
    Value,
    ceil_div,
    holds,
    is_run_time,
    product,
    specialise,
)
from treadle.ir._graphs._primitives import require_in_range
from treadle.ir._indices._run_time import is_in_region
from treadle.ir._indices._sizes import is_tracing
from treadle.ops._arithmetic import add, less, less_equal, multiply, where
from treadle.ops._control import cond
from treadle.ops._elementwise import arange, cast, constant, size_value
from treadle.ops._indexing import pad, put_along_axis, take_along_axis
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._selecting._keys import refuse_complex, sort_keys
from treadle.ops._selecting._merging import CHUNK, merged_places
from treadle.ops._views import (
    broadcast_to,
    expand_dims,
    normalise_axis,
    reshape,
    swap_axes,
    view,
)

_ALL_PAIRS = 64  # elements. Up to this length, to compare all pairs is no slower than a call.
_FEW_ROWS = 4  # they would leave most lanes of a sorting network idle
_OWN_PROGRAM = 128  # elements. A shorter axis gains much from code that is made for its length.


@attrs.frozen
class Sort(Composite):
    """A sort along an axis, with NaN last: the elements, or the `positions` that they had.

    The positions are those of a stable sort. Among the elements, zeros of either sign may stand
    for one another, and so may NaNs. Its definition is a merge sort.
    """

    name: ClassVar[str] = "sort"

    source: Value
    axis: int
    positions: bool

    def infer(self) -> tuple[TensorType, ...]:
        refuse_complex(self.source)
        if not 0 <= self.axis < len(self.source.shape):
            raise IRError(f"cannot sort axis {self.axis} of {self.source.type}")
        return (TensorType(DType.INT64, self.source.shape) if self.positions else self.source.type,)

    def decompose(self) -> Sequence[Value]:
        length = self.source.shape[self.axis]
        is_short = isinstance(length, int) and length <= _ALL_PAIRS
        if is_short or self.source.type.size == 0:
            return [_by_counting(self.source, self.axis, self.positions)]
        places = swap_axes(_merge_order(swap_axes(self.source, self.axis, -1)), self.axis, -1)
        return [places if self.positions else take_along_axis(self.source, places, self.axis)]

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        (source,) = operands
        keys = source.astype(self.source.dtype.accumulator.numpy)  # bfloat16 misplaces its NaN
        places = np.argsort(keys, self.axis, kind="stable")
        return [places if self.positions else np.take_along_axis(source, places, self.axis)]


@attrs.frozen
class OrderStatistics(Composite):
    """What `Sort` has at the int64 `ranks` along its axis. A scheduler need not sort the rest.

    The ranks have the source's extents on all other axes. One that is out of range fails the call.
    """

    name: ClassVar[str] = "order_statistics"

    source: Value
    ranks: Value
    axis: int
    positions: bool

    @property
    def _sort(self) -> Sort:
        return Sort(self.source, self.axis, self.positions)

    def infer(self) -> tuple[TensorType, ...]:
        (whole,), shape, axis = self._sort.types, self.ranks.shape, self.axis
        fitted = (*shape[:axis], whole.shape[axis], *shape[axis + 1 :])
        if self.ranks.dtype is not DType.INT64 or len(shape) <= axis or fitted != whole.shape:
            raise IRError(f"{self.ranks.type} are no ranks along axis {axis} of {self.source.type}")
        return (TensorType(whole.dtype, shape),)

    def decompose(self) -> Sequence[Value]:
        return [take_along_axis(self._sort.output(), self.ranks, self.axis)]

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        source, ranks = operands
        require_in_range(ranks, source.shape[self.axis], None)
        return [np.take_along_axis(self._sort.evaluate([source], sizes)[0], ranks, self.axis)]


def sort(source: Value, axis: int = -1) -> tuple[Value, Value]:
    """A sort along an axis, with NaN last: the elements, and where they were. See `Sort`."""
    axis = normalise_axis(axis, len(source.shape))
    source = _with_short_axis_fixed(source, axis)
    return _sorted(source, axis, False), _sorted(source, axis, True)


def order_statistics(
    source: Value, ranks: Value, axis: int = -1, *, positions: bool = False
) -> Value:
    """The elements that a stable sort along an axis would put at int64 `ranks`, or their positions.

    On the other axes the ranks broadcast to the source. A negative one counts from the end.
    """
    axis = normalise_axis(axis, len(source.shape))
    source, count = _with_short_axis_fixed(source, axis), ranks.shape[axis - len(source.shape)]
    ranks = broadcast_to(ranks, (*source.shape[:axis], count, *source.shape[axis + 1 :]))
    if _is_little_work(source, axis) or _may_be_little_work(source, axis):
        return take_along_axis(_sorted(source, axis, positions), ranks, axis)
    return OrderStatistics(source, ranks, axis, positions).output()


def _with_short_axis_fixed(source: Value, axis: int) -> Value:
    """One program serves all long axes, and a short one is guarded to keep its length."""
    length = source.shape[axis]
    if is_run_time(length) or not is_tracing(length) or holds(length - _OWN_PROGRAM - 1):
        return source
    shape = (*source.shape[:axis], specialise(length), *source.shape[axis + 1 :])
    return view(source, shape, lambda at: at)


def _is_little_work(source: Value, axis: int) -> bool:
    """Such a sort is spelled in primitives, so that a loop around it can become one kernel."""
    length, size = source.shape[axis], source.type.size
    if not isinstance(length, int) or not isinstance(size, int):
        return size == 0
    return size == 0 or (length <= _ALL_PAIRS and size <= _FEW_ROWS * length)


def _may_be_little_work(source: Value, axis: int) -> bool:
    """As in a moving median, where a host call in each trip would cost more than the work."""
    return is_run_time(source.shape[axis]) and is_in_region()


def _sorted(source: Value, axis: int, positions: bool) -> Value:
    if _is_little_work(source, axis):
        return _by_counting(source, axis, positions)
    if _may_be_little_work(source, axis):
        return cond(
            less_equal(size_value(source.shape[axis]), _ALL_PAIRS),
            lambda: [_by_counting(source, axis, positions)],
            lambda: Sort(source, axis, positions).outputs,
        )[0]
    return Sort(source, axis, positions).output()


def _by_counting(source: Value, axis: int, positions: bool) -> Value:
    """An element's rank is the number of those that come before it."""
    rows = swap_axes(source, axis, -1)
    places, pairs = cast(arange(rows.shape[-1]), DType.INT32), (*rows.shape, rows.shape[-1])
    own, other = (sort_keys(broadcast_to(expand_dims(rows, [k]), pairs)) for k in (-1, -2))
    is_earlier = less(broadcast_to(places, pairs), expand_dims(places, [1]))
    is_before = where(is_earlier, less_equal(other, own), less(other, own))
    ranks = reduce(Fold(Op.ADD), cast(is_before, DType.INT32), [-1])
    moved = arange(rows.shape[-1]) if positions else rows
    room = broadcast_to(constant(0, moved.dtype), rows.shape)
    return swap_axes(put_along_axis(room, ranks, moved, -1), axis, -1)


def _merge_order(source: Value) -> Value:
    """A stable argsort of the last axis. Its chunks are sorted first, and then merged."""
    *others, length = source.shape
    rows, chunks = product(others), ceil_div(length, CHUNK)
    keys = sort_keys(reshape(source, [rows, length]))
    # The padding comes last and loses its ties, so it stays last.
    greatest = constant(np.iinfo(keys.dtype.numpy).max, keys.dtype)
    padded = pad(keys, [(0, 0), (0, chunks * CHUNK - length)], fill=greatest)
    runs = reshape(padded, [rows, chunks, CHUNK])
    within = Sort(runs, 2, True).output()
    places = add(within, expand_dims(multiply(arange(chunks), CHUNK), [1]))
    if isinstance(length, int) and length + CHUNK < 2**31:
        places = cast(places, DType.INT32)
    keys, places = (reshape(v, padded.shape) for v in (take_along_axis(runs, within, 2), places))
    order = view(merged_places(keys, places, chunks), [rows, length], lambda at: at)
    return reshape(cast(order, DType.INT64), source.shape)
