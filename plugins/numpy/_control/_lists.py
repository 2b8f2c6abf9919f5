"""A list that a loop or a branch appends to, or indexes, and that the program therefore holds.

Its items are rows of buffers, one for each leaf of an item. A buffer doubles when it is full,
unless a loop has made room for all its trips.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import (
    DType,
    Index,
    Value,
    below,
    holds,
    is_run_time,
    product,
    require,
)
from treadle.plugins.numpy._control._state._forms import Form
from treadle.plugins.numpy._control._state._rows import Buffers, Leaf, Rows, table_of
from treadle.plugins.numpy._control._state._snapshot import (
    DEAD,
    Slot,
    Snapshot,
    Tracked,
)
from treadle.plugins.numpy._nesting import (
    MAPPINGS,
    is_sequence,
    put_together,
)
from treadle.plugins.numpy._tracer._array import TracedArray, lift
from treadle.plugins.numpy._tracer._base import Trace, Tracer
from treadle.plugins.numpy._tracer._journal import open_journals
from treadle.plugins.numpy._tracer._memory import Memory
from treadle.plugins.numpy._tracer._scalars._mixed import number_of
from treadle.plugins.numpy._tracer._sizes import as_index, from_index, not_below_zero

CHANGED_ITEM = "a list or a dict may change after it was put in a list that a loop has made"
_SMALL_ITEM, _MOST_RESERVED = 64, 2**24  # elements. Most trips may append nothing.


@attrs.define
class Appends:
    """Those of one trip of the innermost loop."""

    reserved: dict[Any, float]
    trips: Index | None
    outer: Appends | None
    counts: dict[Any, float] = attrs.Factory(dict)
    """Infinite for a list that an inner loop appends to."""


_appends = contextvars.ContextVar[Appends | None]("appends", default=None)


@contextlib.contextmanager
def counting_appends(reserved: dict[Any, float], trips: Index | None) -> Iterator[Appends]:
    token = _appends.set(appends := Appends(reserved, trips, _appends.get()))
    try:
        yield appends
    finally:
        _appends.reset(token)


def _is_worth_reserving(rows: Rows, trips: Index | None) -> bool:
    size = sum(product(blank.shape[1:]) for blank in rows.blanks())
    if trips is None or not isinstance(size, int) or size > _SMALL_ITEM:
        return False
    return is_run_time(trips) or holds(_MOST_RESERVED - trips * size)


class GrownList(Tracer, Tracked):
    __class__ = list  # type: ignore[assignment]

    def __init__(self, trace: Trace, items: Sequence[Any]) -> None:
        self._trace = trace
        self._count: Any
        self._buffers: Any = table_of(trace, items) or DEAD
        self._arrays = Memory(ops.constant(False))
        """An alias of each array that it holds. A later write to one would show in the list."""
        self._is_item = False
        self._count = 0 if self._buffers is DEAD else len(items)
        for item in items[self._count :]:
            self._append(item, has_room=False)

    def extend(self, items: Any) -> None:
        for item in list(items):
            self.append(item)

    def __iadd__(self, items: Any) -> GrownList:  # type: ignore[misc]
        self.extend(items)
        return self

    def pop(self, key: Any = -1, /) -> Any:
        self._require_changeable()
        item = self[key]
        self._require(self._count > 0, "a list is empty")
        if type(key) is not int or key != -1:
            self._require((key >= -self._count) & (key < self._count), "a list has no such item")
            self._reorder(lambda places: places + (places >= key + (key < 0) * self._count))
        self._count -= 1
        return item

    def reverse(self) -> None:
        self._reorder(lambda places: self._count - 1 - places)

    def _reorder(self, source_of: Callable[[Any], Any]) -> None:
        """`source_of` takes the places of the items, and gives those that they come from."""
        self._require_changeable()
        if self._buffers is DEAD:
            return
        count = as_index(self._count)
        sources = source_of(TracedArray(self._trace, ops.arange(count)))
        arrays: list[Any] = [TracedArray(self._trace, buffer) for buffer in self._buffers.values]
        for array, column in zip(arrays, self._columns(), strict=True):
            array[: from_index(self._trace, count)] = column[np.minimum(sources, self._count - 1)]
        self._buffers = Buffers(self._buffers.rows, [array._value for array in arrays])

    def _require_changeable(self) -> None:
        if self._is_item:
            raise UnsupportedError(CHANGED_ITEM)

    def append(self, item: Any) -> None:
        has_room = False
        if appends := _appends.get():
            count = appends.counts[self._key] = appends.counts.get(self._key, 0) + 1
            has_room = count <= appends.reserved.get(self._key, 0) < math.inf and (
                self._buffers is not DEAD and _is_worth_reserving(self._buffers.rows, appends.trips)
            )
            while appends := appends.outer:
                appends.counts[self._key] = math.inf
        self._append(item, has_room=has_room)

    @property
    def _key(self) -> Any:
        return _Key(self)

    def _fitted(self, item: Any) -> tuple[Rows, list[Value], list[Value]]:
        """The form that takes the item too, and in that form the buffers and the item's leaves."""
        self._require_changeable()
        own, values = Rows.of(self._trace, item)
        rows = own if self._buffers is DEAD else self._buffers.rows.join(self._trace, own)
        self._watch(item)
        return rows, rows.parts(self._trace, self._buffers), rows.convert(own, values)

    def _watch(self, item: Any) -> None:
        """Python's list would show a later change to an item, and the buffers have a copy."""
        if type(item) is GrownList:
            item._is_item = True
        elif type(item) is TracedArray and not item._scalar:
            for root in (item._memory.root, *item._memory.root.aliases):
                self._arrays.link(root, None)
        elif is_sequence(item) or type(item) in MAPPINGS:
            parts = list(item.values() if type(item) in MAPPINGS else item)
            if not isinstance(item, tuple):
                if any(isinstance(j, Snapshot) and j.is_old(item) for j in open_journals()):
                    raise UnsupportedError(CHANGED_ITEM)
                self._trace._held_containers[id(item)] = item, parts
            for part in parts:
                self._watch(part)

    def _append(self, item: Any, *, has_room: bool) -> None:
        rows, buffers, values = self._fitted(item)
        buffers = buffers if has_room else self._with_room(buffers, 1)
        self._buffers = Buffers(rows, list(map(self._put, buffers, values)))
        self._count += 1

    def __setitem__(self, key: Any, item: Any) -> None:
        if type(key) is slice or self._buffers is DEAD:
            self._refuse()
        rows, buffers, values = self._fitted(item)
        arrays: list[Any] = [TracedArray(self._trace, buffer) for buffer in buffers]
        place = TracedArray(self._trace, ops.arange(as_index(self._count)))[key]
        for array, value in zip(arrays, values, strict=True):
            array[place] = TracedArray(self._trace, value)
        self._buffers = Buffers(rows, [array._value for array in arrays])

    def _put(self, buffer: Value, row: Value) -> Value:
        if isinstance(self._count, TracedArray):
            place = ops.reshape(self._trace.value(self._count, np.int64), [1])
            return ops.put_points(buffer, [place], ops.expand_dims(row, [0]))
        position = as_index(self._count)
        require(below(position, buffer.shape[0]), "a list has no room for an item")
        return ops.update(buffer, row, lambda axes: (position, *axes))

    def _with_room(self, buffers: list[Value], more: Index) -> list[Value]:
        room = buffers[0].shape[0]

        def grown() -> list[Value]:
            shapes = [(2 * room + more, *buffer.shape[1:]) for buffer in buffers]
            return [
                ops.view(buffer, shape, lambda axes: axes, lambda axes: below(axes[0], room))
                for buffer, shape in zip(buffers, shapes, strict=True)
            ]

        is_full = self._count + from_index(self._trace, more - room) > 0
        if not isinstance(is_full, Tracer):
            return grown() if is_full else buffers
        return ops.cond(self._trace.value(is_full), grown, lambda: buffers)

    def _reserve(self, forms: dict[Slot, Form], count: float, trips: Index | None) -> None:
        """Make room for so many items in each trip."""
        if not isinstance(count, int):
            return
        rows = forms.get(Slot(vars(self), "_buffers"))
        if type(rows) is Rows and trips is not None and _is_worth_reserving(rows, trips):
            more = count * not_below_zero(trips)
            buffers = self._with_room(rows.parts(self._trace, self._buffers), more)
            self._buffers = Buffers(rows, buffers)

    def _length(self) -> Any:
        return self._count

    def _columns(self) -> list[Any]:
        """For each leaf, an array of all the items'."""
        if self._arrays.behind:
            raise UnsupportedError(
                "an array is written to after it was appended to this list. Append a copy of it."
            )
        length, values = as_index(self._count), self._buffers.values
        require((length, values[0].shape[0] - length), "a list is longer than its buffer")
        shown = (ops.view(value, (length, *value.shape[1:]), lambda at: at) for value in values)
        return [TracedArray(self._trace, value) for value in shown]

    def _as_array(self, *, has_dtype: bool = False) -> Any:
        """`has_dtype` says that it is converted next, so that its own dtype does not matter."""

        def joined(tree: Any) -> Any:
            return np.stack([*map(joined, tree)], 1) if isinstance(tree, list | tuple) else tree

        if self._buffers is DEAD:
            return lift(self._trace, np.zeros(0))
        rows = self._buffers.rows
        columns = rows.by_leaf([column._value for column in self._columns()])
        array = joined(
            put_together(
                rows.outline,
                map(functools.partial(self._as_one, has_dtype=has_dtype), rows.leaves, columns),
            )
        )
        if array.ndim > 1 or not (has_dtype or array.dtype == float):
            self._require(self._count > 0, "an empty list becomes an array of floats")
        return array

    def _as_position(self) -> Any:
        """As an index of an array, an empty list is of ints."""
        if self._buffers is DEAD:
            return np.zeros(0, int)
        if self._buffers.rows.outline is not None:
            return self._as_array()
        (leaf,) = self._buffers.rows.leaves
        return self._as_one(leaf, [column._value for column in self._columns()])

    def _as_one(self, leaf: Leaf, values: Sequence[Value], has_dtype: bool = False) -> TracedArray:
        """To `np.array`, Python's numbers have 64 bits."""
        dtypes = {kind: leaf.type.only({kind}.__contains__).storage for kind in leaf.type.kinds}
        dtype = DType.of(np.result_type(*(each.numpy for each in dtypes.values())))
        if len({*dtypes.values()}) > 1 and not has_dtype:
            widest = leaf.type.only(lambda kind: dtypes[kind] is dtype)
            needed = (
                [widest] if widest.kinds else [leaf.type.only({k}.__contains__) for k in dtypes]
            )
            for kinds in needed:
                is_there = TracedArray(self._trace, kinds.has(values[1])).any()
                self._require(is_there, "a list becomes an array of a narrower dtype")
        return TracedArray(self._trace, leaf.type.as_dtype(values, dtype))

    def _require(self, holds: Any, problem: str) -> None:
        if holds is not True:
            self._trace._checks.require(self._trace.value(holds), problem)

    def _promotes_as(self) -> Any:
        return self._as_array().dtype

    def _as_value(self, dtype: DType) -> Value:
        return self._trace.value(self._as_array(), dtype.numpy)

    def _is_known(self) -> bool:
        return False

    def __getitem__(self, key: Any) -> Any:
        if self._buffers is DEAD:
            return self._copy(DEAD, 0) if type(key) is slice else [][0]
        rows, trace = self._buffers.rows, self._trace
        if rows.has_containers:
            raise UnsupportedError(
                "a list of lists or dicts that a loop has made can only be returned or made an"
                " array. Use tuples, or an array such as np.zeros((n, m))."
            )
        values = [column[key]._value for column in self._columns()]
        if type(key) is slice:
            return self._copy(Buffers(rows, values), from_index(trace, values[0].shape[0]))
        return put_together(rows.outline, map(self._leaf, rows.leaves, rows.by_leaf(values)))

    def _leaf(self, leaf: Leaf, values: Sequence[Value]) -> TracedArray:
        if leaf.shape is None:
            return number_of(self._trace, leaf.type, values)
        array = TracedArray(self._trace, values[0])
        array._memory.refusal = "an item of a list that a loop has made cannot be written to"
        return array

    def _copy(self, buffers: Any, count: Any) -> GrownList:
        copy = GrownList(self._trace, [])
        copy._buffers, copy._count, copy._arrays = buffers, count, self._arrays
        return copy

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "a list that a loop or a branch has changed can only be appended to, popped, reversed,"
            " indexed, searched with 'in', iterated over, measured, returned or made an array."
            " Call np.array on it first."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(list, name):
            raise AttributeError(f"'list' object has no attribute {name!r}")
        self._refuse()

    _concrete = __len__ = __iter__ = __bool__ = __contains__ = __delitem__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __eq__ = __ne__ = __array__ = _refuse
    __copy__ = __reversed__ = _refuse
    __hash__ = None  # type: ignore[assignment]


@attrs.frozen(eq=False)
class _Key:
    """A list as a key of a dict."""

    grown: GrownList

    def __eq__(self, other: Any) -> bool:
        return self.grown is other.grown

    def __hash__(self) -> int:
        return id(self.grown)

    def _reserve(self, *args: Any) -> None:
        self.grown._reserve(*args)
