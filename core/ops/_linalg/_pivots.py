"""How generated code tells that a matrix is singular, or too nearly so to be sure."""

from typing import NamedTuple

from treadle.ir import Op, Value
from treadle.ops._arithmetic import equal, less, multiply, subtract, where
from treadle.ops._elementwise import elementwise

_NOISE = 2.0**-44  # 256 units in the last place


class Outcome(NamedTuple):
    """The result of an elimination, and two bools for each matrix."""

    result: Value
    has_failed: Value
    """The matrix is singular or, for Cholesky's method, not positive definite."""
    is_doubtful: Value
    """A pivot may be mere rounding error, so that LAPACK could fail where this has not."""


def is_noise(pivot: Value, source: Value) -> Value:
    """Whether the pivot is as small as the rounding error of a number that it was computed from."""
    return less(elementwise(Op.ABS, pivot), multiply(elementwise(Op.ABS, source), _NOISE))


def cancel(entry: Value, term: Value) -> Value:
    """`entry - term`, which is zero if they are equal once `term`, a product, has been rounded.

    An FMA would leave that product's rounding error, and hide that a matrix is singular.
    """
    return subtract(entry, where(equal(entry, term), entry, term))
