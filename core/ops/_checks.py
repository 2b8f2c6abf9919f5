"""Fail a call with a message, for a reason that only the data shows."""

from treadle._errors import InputError
from treadle.ir import Check, DType, Index, Op, Value, is_surely_equal
from treadle.ir._failure import exception_name
from treadle.ops._arithmetic import bitwise_and, less, less_equal
from treadle.ops._elementwise import cast, size_value
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import broadcast_to


def check(
    value: Value, condition: Value, message: str, *, error: type[Exception] = ValueError
) -> Value:
    """`value`, but the call fails where `condition`, broadcast to its shape, is false.

    It raises a `CheckError` with the message, which is an `InputError` and also an `error`, such
    as `ZeroDivisionError`. A condition that does not broadcast to `value` must hold everywhere.
    As with a gather, an element that no output needs may go unchecked, so use the result.
    """
    if condition.dtype is not DType.BOOL:
        raise InputError(f"the condition of a check must be bool, not {condition.dtype}")
    if not _broadcasts(condition, value):
        condition = reduce(Fold(Op.AND), condition, range(len(condition.shape)))
    spread = broadcast_to(condition, value.shape)
    return Check(value, spread, message, exception_name(error)).output()


def checked_positions(positions: Value, extent: Index, subject: str) -> Value:
    """Positions as int64. One that is not from 0 to `extent - 1` fails the call.

    Use it where a negative position must not count from the end, as it would in a gather.
    """
    positions = cast(positions, DType.INT64)
    inside = bitwise_and(less_equal(0, positions), less(positions, size_value(extent)))
    # One program serves every value of a symbolic extent, so its message cannot give the number.
    rule = f"be from 0 to {extent - 1}" if isinstance(extent, int) else "lie within its axis"
    return check(positions, inside, f"{subject} is out of range: it must {rule}")


def _broadcasts(condition: Value, value: Value) -> bool:
    if len(condition.shape) > len(value.shape):
        return False
    pairs = zip(reversed(condition.shape), reversed(value.shape), strict=False)
    return all(own == 1 or is_surely_equal(own, other) for own, other in pairs)
