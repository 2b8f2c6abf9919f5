"""Count the elements of each bin."""

from treadle.ir import DType, Index, Op, Value, holds
from treadle.ops._elementwise import cast, constant
from treadle.ops._indexing import put_points
from treadle.ops._views import broadcast_to


def bin_totals(bins: Value, length: Index, weights: Value | None = None) -> Value:
    """For each of `length` bins, how often it occurs in `bins`, or the sum of its weights.

    Counts are int64. A bin is an index, so it fails the call if it is out of range.
    """
    if weights is None:  # 32 bits take less of a cache, and a GPU can add them atomically
        one = constant(1, DType.UINT32 if holds(2**32 - 1 - bins.type.size) else DType.INT64)
        return cast(bin_totals(bins, length, one), DType.INT64)
    return put_points(broadcast_to(constant(0, weights.dtype), [length]), [bins], weights, Op.ADD)
