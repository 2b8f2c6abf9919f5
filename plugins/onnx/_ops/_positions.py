"""Lengths from the data, checked against the axis that they measure."""

from treadle.ir import Index, Value
from treadle.ops import checked_positions


def checked_lengths(lengths: Value, most: Index, subject: str) -> Value:
    """The lengths as int64. One that is not from 0 to `most` fails the call."""
    return checked_positions(lengths, most + 1, subject)
