"""Look many keys up in one table."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle._errors import InputError, IRError
from treadle.ir import Composite, DType, Gather, Graph, Index, Input, Op, TensorType, Value
from treadle.ir._indices._run_time import is_in_region
from treadle.ops._arithmetic import add, bitwise_or, equal, isnan, less, subtract, ufunc, where
from treadle.ops._control import cond, loop
from treadle.ops._elementwise import cast, constant, elementwise, size_value, widen
from treadle.ops._indexing import pad, put_points
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._selecting._keys import refuse_complex
from treadle.ops._selecting._sorting import Sort
from treadle.ops._sizes import run_time_size
from treadle.ops._views import broadcast_to, expand_dims, reshape, take_one

_UNROLLED_TABLE = 15  # elements
_FEW_KEYS = 16  # they leave a scheduler too few searches to interleave
_FEW_TESTS = 24  # to compare vectors of keys with each is faster than to look single keys up
_FLAGS_FOR_EACH = 6  # element of `is_in`'s operands. NumPy allows its table as many.


@attrs.frozen
class BinarySearch(Composite):
    """For each key, how many elements of a sorted vector are less, or with `or_equal` not greater.

    A comparison with NaN is false, so NaNs may end the table, and a key that is NaN gives 0.
    """

    name: ClassVar[str] = "binary_search"

    table: Value
    keys: Value
    or_equal: bool

    def infer(self) -> tuple[TensorType, ...]:
        table, keys = self.table, self.keys
        if len(table.shape) != 1 or table.dtype is not keys.dtype or keys.dtype.kind not in "iuf":
            raise IRError(f"cannot search {table.type} for {keys.type}")
        return (TensorType(DType.INT64, keys.shape),)

    def decompose(self) -> Sequence[Value]:
        # A loop may reach through a view to its source, which is no operand of this node.
        table, keys = (Input(value.type).output() for value in self.inputs)
        definition = Graph((table, keys), (_by_halving(table, keys, or_equal=self.or_equal),))
        return definition.rewrite(lambda _: None, self.inputs).outputs


def _by_halving(table: Value, keys: Value, *, or_equal: bool) -> Value:
    def advanced(low: Value, step: Value) -> Value:
        """`low + step` where so many elements come before the key, and else `low`."""
        probe = Gather(table, add(low, subtract(step, 1)), 0).output()
        passes = ufunc(Op.LE if or_equal else Op.LT, probe, keys)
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


def _search(table: Value, keys: Value, *, or_equal: bool) -> Value:
    """A few searches are spelled in primitives, so that a loop around them can be one kernel."""
    count = keys.type.size
    if count < _FEW_KEYS if isinstance(count, int) else is_in_region():
        return _by_halving(table, keys, or_equal=or_equal)
    return BinarySearch(table, keys, or_equal).output()


def _comparable(value: Value) -> Value:
    refuse_complex(value)
    return cast(value, DType.UINT8) if value.dtype is DType.BOOL else widen(value)


def search_sorted(table: Value, keys: Value, *, right: bool = False) -> Value:
    """`numpy.searchsorted`: how many elements of a sorted vector come before each key.

    With `right`, those that equal the key count too. NaN is greater than any number.
    """
    if len(table.shape) != 1 or table.dtype is not keys.dtype:
        raise InputError(f"cannot search {table.type} for {keys.type}")
    table, keys = _comparable(table), _comparable(keys)
    places = _search(table, keys, or_equal=right)
    if keys.dtype.kind != "f":
        return places
    if right:
        return where(isnan(keys), size_value(table.shape[0]), places)
    return where(isnan(keys), _search(table, constant(math.inf, keys.dtype), or_equal=True), places)


def is_in(keys: Value, tests: Value) -> Value:
    """`numpy.isin`: whether each key equals some element of `tests`, which has the same dtype."""
    if tests.dtype is not keys.dtype:
        raise InputError(f"cannot search {tests.type} for {keys.type}")
    count, size = tests.type.size, keys.type.size
    keys, tests = _comparable(keys), _comparable(reshape(tests, [count]))
    if isinstance(count, int) and count <= _FEW_TESTS:
        matches = (equal(keys, take_one(tests, 0, k)) for k in range(count))
        return functools.reduce(bitwise_or, matches, broadcast_to(constant(False), keys.shape))
    if isinstance(size, int) and size < _FEW_KEYS:
        return reduce(Fold(Op.OR), equal(expand_dims(keys, [-1]), tests), [-1])
    if keys.dtype.kind == "f":
        return _by_searching(keys, tests)
    # Unsigned differences wrap, so they are small only between the least and the greatest.
    least, greatest = (cast(reduce(Fold(op), tests, [0]), DType.UINT64) for op in (Op.MIN, Op.MAX))
    span = subtract(greatest, least)
    most = cast(size_value(_FLAGS_FOR_EACH * (count + size)), DType.UINT64)

    def by_flags() -> list[Value]:
        """A flag for each integer in that range, and one more that stands for all the others."""
        outside = add(span, 1)
        flags = broadcast_to(constant(False), [run_time_size(outside) + 1])
        flags = put_points(flags, [subtract(cast(tests, DType.UINT64), least)], constant(True))
        places = elementwise(Op.MIN, subtract(cast(keys, DType.UINT64), least), outside)
        return [Gather(flags, places, 0).output()]

    is_dense = less(span, where(less(0, size_value(count)), most, 0))
    return cond(is_dense, by_flags, lambda: [_by_searching(keys, tests)])[0]


def _by_searching(keys: Value, tests: Value) -> Value:
    table = Sort(tests, 0, False).output()
    places = _search(table, keys, or_equal=True)
    nearest = Gather(pad(table, [(1, 0)]), places, 0).output()
    return elementwise(Op.AND, equal(nearest, keys), less(0, places))
