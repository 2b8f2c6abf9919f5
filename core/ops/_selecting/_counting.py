"""Find the bin of each element, and count the elements of each bin."""

from treadle._errors import InputError
from treadle.ir import DType, Gather, Index, Op, Value
from treadle.ops._arithmetic import add, bitwise_and, bitwise_or, isnan, less, subtract, ufunc
from treadle.ops._control import loop
from treadle.ops._elementwise import cast, constant, elementwise, size_value
from treadle.ops._indexing import put_points
from treadle.ops._selecting._radix_sort import refuse_complex
from treadle.ops._views import broadcast_to

# Elements. The steps of a longer search wait less for one another if each is a pass over all keys.
_UNROLLED_TABLE = 15


def search_sorted(table: Value, keys: Value, *, right: bool = False) -> Value:
    """`numpy.searchsorted`: how many elements of a sorted vector come before each key.

    With `right`, those that equal the key count too. NaN is greater than any number.
    """
    refuse_complex(table)
    if len(table.shape) != 1 or table.dtype is not keys.dtype:
        raise InputError(f"cannot search {table.type} for {keys.type}")

    def advanced(low: Value, step: Value) -> Value:
        """`low + step` where so many elements come before the key, and else `low`."""
        probe = Gather(table, add(low, subtract(step, 1)), 0).output()
        passes = elementwise(Op.NOT, _precedes(keys, probe)) if right else _precedes(probe, keys)
        # A select could become a branch, which the processor would guess wrong half of the time.
        return add(low, elementwise(Op.MUL, cast(passes, DType.INT64), step))

    # Each answer lies from `low` to `low + span`.
    low, (span,) = broadcast_to(constant(0, DType.INT64), keys.shape), table.shape
    if isinstance(span, int) and span <= _UNROLLED_TABLE:
        while span:
            low, span = advanced(low, size_value(span - span // 2)), span // 2
        return low

    def halve(_: Index, __: Value, span: Value, low: Value) -> list[Value]:
        rest = elementwise(Op.SHR, span, 1)
        return [less(0, rest), rest, advanced(low, subtract(span, rest))]

    return loop(halve, [less(0, size_value(span)), size_value(span), low], tested=True)[-1]


def _precedes(a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        return ufunc(Op.LT, a, b)
    return bitwise_or(less(a, b), bitwise_and(isnan(b), elementwise(Op.EQ, a, a)))


def bin_totals(bins: Value, length: Index, weights: Value | None = None) -> Value:
    """For each of `length` bins, how often it occurs in `bins`, or the sum of its weights.

    Counts are int64. A bin is an index, so it fails the call if it is out of range.
    """
    weights = constant(1, DType.INT64) if weights is None else weights
    return put_points(broadcast_to(constant(0, weights.dtype), [length]), [bins], weights, Op.ADD)
