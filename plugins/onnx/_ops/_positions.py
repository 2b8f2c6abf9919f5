"""Positions and lengths from the data that, unlike a gather's, do not count from the end."""

from treadle import ops
from treadle.ir import DType, Index, Value
from treadle.ops import less


def checked_positions(positions: Value, extent: Index, subject: str) -> Value:
    """The positions as int64. One that is not from 0 to `extent - 1` fails the call."""
    positions = ops.cast(positions, DType.INT64)
    inside = ops.bitwise_and(ops.less_equal(0, positions), less(positions, ops.size_value(extent)))
    # One program serves every value of a symbolic extent, so its message cannot give the number.
    rule = f"be from 0 to {extent - 1}" if isinstance(extent, int) else "lie within its axis"
    return ops.check(positions, inside, f"{subject} is out of range: it must {rule}")


def checked_lengths(lengths: Value, most: Index, subject: str) -> Value:
    """The lengths as int64. One that is not from 0 to `most` fails the call."""
    return checked_positions(lengths, most + 1, subject)
