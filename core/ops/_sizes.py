"""Bind sizes that the data decides, and compute with extents that no example value settles."""

import collections
import functools
import weakref
from collections.abc import Hashable

from treadle._errors import InputError
from treadle.ir import (
    BindSize,
    Constant,
    Control,
    DType,
    Index,
    Input,
    Iota,
    Map,
    Op,
    Opaque,
    Size,
    Value,
    View,
    holds,
    is_less,
    is_run_time,
    is_surely_equal,
    maximum,
    minimum,
    require,
    subexpressions,
)
from treadle.ir._indices._index import Binary
from treadle.ir._indices._run_time import latest_origin, new_size, open_regions
from treadle.ir._indices._sizes import specialise_if_long

_COMPARED_NODES = 48  # how far back two counts are compared. Beyond that they must share values
_MOST_OPERATIONS = 32  # in the formula of an extent
_NO_BROADCAST = "cannot broadcast: two extents differ, and neither is 1"

_bound = weakref.WeakValueDictionary[Hashable, Size]()


def run_time_size(count: Value, label: str = "count", *, at_most: Index | None = None) -> Size:
    """An integer from the data as a size, which shapes and views can use like any other.

    The call fails if it is negative. `at_most` is a promise: the program does not test it.
    Counts that are computed in the same way from the same values give the same size.
    """
    if count.dtype.kind not in "iu" or count.type.size != 1:
        raise InputError(f"a size must be one integer, not {count.type}")
    if count.shape:
        count = View(count, (), (0,) * len(count.shape)).output()
    if count.dtype is not DType.INT64:
        count = Map(Op.CAST, (count,), DType.INT64).output()
    recipe, regions = _recipe(count), open_regions()
    for region in regions:
        size = _bound.get((region, recipe, at_most))
        if size is not None and not latest_origin(size).closed:
            return size
    size = _bound[regions[0], recipe, at_most] = new_size(label, at_most)
    hand_out(BindSize(count, size))
    return size


def _recipe(root: Value) -> Hashable:
    """How a value is computed. Values with equal recipes have equal contents."""
    steps: list[Hashable] = []
    pending, is_constant = collections.deque([root]), True
    while pending and len(steps) < _COMPARED_NODES:
        value = pending.popleft()
        node = value.node
        if isinstance(node, Input | Opaque):
            steps.append(value)
        else:
            steps.append((type(node), value.index, len(node.inputs), *node.attributes.values()))
            pending += node.inputs
        is_constant = is_constant and isinstance(node, Constant | Map | View)
    # What comes from constants alone could equal a count of another graph.
    return root if is_constant and not pending else (*steps, *pending)


def hand_out(node: Control) -> list[Value]:
    """The node's results. Whatever uses a size that it binds will come after it."""
    for size in node.binds:
        assert size._origin, "the builders make their own sizes"
        size._origin.witness = next(value for value in node.outputs if size in value.shape)
        size._origin.closed = False
    return list(node.outputs)


def shortened(extent: Index) -> Index:
    """The extent, or a number or a size in its place if its formula is too long to build on."""
    if not is_run_time(extent):
        return specialise_if_long(extent)
    if sum(isinstance(part, Binary) for part in subexpressions(extent)) <= _MOST_OPERATIONS:
        return extent
    return run_time_size(Iota((), extent).output(), "extent")


def one_if_negative(index: Index) -> Index:
    """1 if the index is negative, and else 0. That is a formula if only the program can tell."""
    if not is_run_time(index):
        return int(is_less(index, 0))
    if holds(index):
        return 0
    return 1 if holds(-1 - index) else minimum(maximum(-index, 0), 1)


def broadcast_extent(first: Index, second: Index) -> Index | None:
    """What two extents broadcast to, or None if they are sure not to fit."""
    if second == 1 or is_surely_equal(first, second) or is_surely_equal(second, 1):
        return first
    if is_surely_equal(first, 1):
        return second
    if not (is_run_time(first) or is_run_time(second)):
        return None
    for extent, other in ((first, second), (second, first)):
        if not is_run_time(extent) or holds(extent - 2):
            return extent if broadcast_step(other, extent) is not None else None
    # Either may turn out to be 1. The formula is that of all the extents that have met so far, so
    # that it stays the same when the result meets one of them again.
    members = [latest_origin(e).broadcasts.get(e, (e,)) for e in (first, second)]
    joined = tuple(dict.fromkeys(members[0] + members[1]))
    result = functools.reduce(maximum, joined) * functools.reduce(minimum, (*joined, 1))
    for extent, own in zip((first, second), members, strict=True):
        if len(own) == len(joined):
            result = extent
    latest_origin(result).broadcasts[result] = joined
    for extent in (first, second):
        broadcast_step(extent, result)
    return result


def broadcast_step(extent: Index, target: Index) -> Index | None:
    """1 if an axis has the target's extent, 0 if it repeats, and None if it is sure not to fit."""
    if extent != 1 and is_surely_equal(extent, target):
        return 1
    if is_surely_equal(extent, 1):
        return 0
    may_repeat = is_run_time(extent) and not holds(extent - 2)
    misfit = (extent - target) * (extent - 1 if may_repeat else 1)
    if holds(misfit - 1) or holds(-1 - misfit):
        return None
    require((misfit, -misfit), _NO_BROADCAST)
    return minimum(extent - 1, 1) if may_repeat else 1
