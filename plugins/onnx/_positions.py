"""Positions and lengths from the data that, unlike a gather's, do not count from the end."""

from treadle import ops
from treadle.ir import DType, Gather, Index, Op, Value
from treadle.ops import elementwise


def from_zero(positions: Value, extent: Index) -> Value:
    """For an axis of this extent. A negative one is put past its end, so its use is an error."""
    positions = ops.cast(positions, DType.INT64)
    return elementwise(
        Op.SELECT, elementwise(Op.LT, positions, 0), ops.size_value(extent), positions
    )


def checked_lengths(lengths: Value, most: Index) -> Value:
    """The lengths as int64. One that is not from 0 to `most` fails the call."""
    return Gather(ops.arange(most + 1), from_zero(lengths, most + 1), 0).output()
