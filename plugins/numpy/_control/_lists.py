"""A list that a loop or a branch appends to, or indexes, and that the program therefore holds.

Its items are rows of buffers, one for each leaf of an item. A buffer doubles when it is full,
unless a loop has made room for all its trips.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import attrs
import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import (
    DType,
    Index,
    Shape,
    TensorType,
    Value,
    below,
    holds,
    is_run_time,
    maximum,
    product,
    require,
    sizes_in,
)
from treadle.plugins.numpy._control._state._forms import Form
from treadle.plugins.numpy._control._state._snapshot import (
    DEAD,
    Slot,
    Snapshot,
    StartOver,
    Tracked,
    replace_list,
)
from treadle.plugins.numpy._nesting import leaves_of, put_together, take_apart
from treadle.plugins.numpy._tracer._array import TracedArray, is_supported
from treadle.plugins.numpy._tracer._base import Trace, Tracer
from treadle.plugins.numpy._tracer._memory import Memory
from treadle.plugins.numpy._tracer._numbers import as_index, from_index

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture

T = TypeVar("T")
_SMALL_ITEM, _MOST_RESERVED = 64, 2**24  # elements. Most trips may append nothing.
_UNEVEN = "it puts items of different shapes in a list"
_PYTHONS = (bool, int, float, complex)


@attrs.frozen
class _Leaf:
    dtype: DType
    shape: Shape
    python: type | None
    """The class of the number, if it is Python's in every item."""


@attrs.frozen
class Rows(Form):
    """The form of the buffers."""

    outline: object
    leaves: tuple[_Leaf, ...]

    def join(self, trace: Trace, other: Rows) -> Rows:
        if self.outline != other.outline:
            raise UnsupportedError(_UNEVEN)
        leaves = []
        for a, b in zip(self.leaves, other.leaves, strict=True):
            if a.shape != b.shape:
                raise UnsupportedError(_UNEVEN)
            dtype = DType.of(np.result_type(a.dtype.numpy, b.dtype.numpy))
            python = a.python and b.python and type(dtype.numpy.type().item())
            leaves.append(_Leaf(dtype, a.shape, python))
        return Rows(self.outline, tuple(leaves))

    def blanks(self) -> list[TensorType]:
        return [TensorType(leaf.dtype, (0, *leaf.shape)) for leaf in self.leaves]

    def parts(self, trace: Trace, held: Any) -> list[Value]:
        if held is DEAD:
            return [ops.broadcast_to(ops.constant(0, t.dtype), t.shape) for t in self.blanks()]
        return [ops.cast(b, leaf.dtype) for b, leaf in zip(held.values, self.leaves, strict=True)]

    def build(self, trace: Trace, parts: Iterator[Any]) -> Any:
        return _Buffers(self, [next(parts) for _ in self.leaves])


@attrs.frozen(eq=False)
class _Buffers:
    rows: Rows
    values: Sequence[Value]

    def _form(self) -> Rows:
        return self.rows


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
    size = sum(product(leaf.shape) for leaf in rows.leaves)
    if trips is None or not isinstance(size, int) or size > _SMALL_ITEM:
        return False
    return is_run_time(trips) or holds(_MOST_RESERVED - trips * size)


class GrownList(Tracer, Tracked):
    __class__ = list  # type: ignore[assignment]

    def __init__(self, trace: Trace, items: Sequence[Any]) -> None:
        self._trace = trace
        self._count: Any = 0
        self._buffers: Any = DEAD
        self._arrays = Memory(ops.constant(False))
        """An alias of each array that it holds. A later write to one would show in the list."""
        if items and (kinds := {*map(type, items)}) <= {bool, int, float}:
            table = trace.value(np.array(items))  # one constant, however long the list is
            python = next(kind for kind in (float, int, bool) if kind in kinds)
            self._buffers = _Buffers(Rows(None, (_Leaf(table.dtype, (), python),)), [table])
            self._count = len(items)
        for item in items[self._count :]:
            self._append(item, has_room=False)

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
        trace, leaves = self._trace, list[Any]()
        outline = take_apart(item, leaves)
        if not leaves or not all(is_supported(np.dtype(trace.dtype(leaf))) for leaf in leaves):
            raise UnsupportedError("it puts something other than numbers and arrays in a list")
        values = [trace.value(leaf) for leaf in leaves]
        if any(s in trace._counters for v in values for e in v.shape for s in sizes_in(e)):
            raise UnsupportedError(_UNEVEN)
        pythons = [leaf.__class__ if leaf.__class__ in _PYTHONS else None for leaf in leaves]
        pairs = zip(values, pythons, strict=True)
        rows = Rows(outline, tuple(_Leaf(v.dtype, v.shape, python) for v, python in pairs))
        rows = rows if self._buffers is DEAD else self._buffers.rows.join(trace, rows)
        for leaf in leaves:
            if type(leaf) is TracedArray and not leaf._scalar:
                for root in (leaf._memory.root, *leaf._memory.root.aliases):
                    self._arrays.link(root, None)
        values = [ops.cast(v, leaf.dtype) for v, leaf in zip(values, rows.leaves, strict=True)]
        return rows, rows.parts(trace, self._buffers), values

    def _append(self, item: Any, *, has_room: bool) -> None:
        rows, buffers, values = self._fitted(item)
        buffers = buffers if has_room else self._with_room(buffers, 1)
        self._buffers = _Buffers(rows, list(map(self._put, buffers, values)))
        self._count += 1

    def __setitem__(self, key: Any, item: Any) -> None:
        if type(key) is slice or self._buffers is DEAD:
            self._refuse()
        rows, buffers, values = self._fitted(item)
        arrays = [TracedArray(self._trace, buffer) for buffer in buffers]
        for array, value in zip(arrays, values, strict=True):
            self._filled(array)[key] = TracedArray(self._trace, value)
        self._buffers = _Buffers(rows, [array._value for array in arrays])

    def _filled(self, buffer: TracedArray) -> Any:
        length, value = as_index(self._count), buffer._value
        require((length, value.shape[0] - length), "a list is longer than its buffer")
        memory = buffer._memory.view(ops.view(value, (length, *value.shape[1:]), lambda at: at))
        assert memory
        return TracedArray(self._trace, memory)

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
            more = count * (trips if holds(trips) else maximum(trips, 0))
            buffers = self._with_room(rows.parts(self._trace, self._buffers), more)
            self._buffers = _Buffers(rows, buffers)

    def _length(self) -> Any:
        return self._count

    def _columns(self) -> list[Any]:
        """For each leaf, an array of all the items'."""
        if self._arrays.behind:
            raise UnsupportedError(
                "an array is written to after it was appended to this list. Append a copy of it."
            )
        if self._buffers is DEAD:
            return [np.zeros(0)]
        return [self._filled(TracedArray(self._trace, v)).copy() for v in self._buffers.values]

    def _as_array(self) -> Any:
        def joined(tree: Any) -> Any:
            return np.stack([*map(joined, tree)], 1) if isinstance(tree, list | tuple) else tree

        outline = None if self._buffers is DEAD else self._buffers.rows.outline
        return joined(put_together(outline, iter(self._columns())))

    def _promotes_as(self) -> Any:
        return self._as_array().dtype

    def _as_value(self, dtype: DType) -> Value:
        return self._trace.value(self._as_array(), dtype.numpy)

    def _is_known(self) -> bool:
        return False

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice or self._buffers is DEAD:
            self._refuse()
        items = []
        for column, leaf in zip(self._columns(), self._buffers.rows.leaves, strict=True):
            item = column[key]
            item._memory.refusal = "an item of a list that a loop has made cannot be written to"
            items.append(self._trace._to_python(item, leaf.python) if leaf.python else item)
        return put_together(self._buffers.rows.outline, iter(items))

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "a list that a loop or a branch has appended to can only be appended to, indexed,"
            " iterated over, measured, returned or made an array. Call np.array on it first."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(list, name):
            raise AttributeError(f"'list' object has no attribute {name!r}")
        self._refuse()

    _concrete = __len__ = __iter__ = __bool__ = __contains__ = __delitem__ = _refuse
    __add__ = __radd__ = __iadd__ = __mul__ = __rmul__ = __eq__ = __ne__ = __array__ = _refuse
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


@attrs.frozen
class Indexable:
    """A plain list or tuple, for one subscript. Only one of numbers takes an index from data."""

    _items: Any

    def _trace_of(self, key: Any) -> Trace | None:
        if not isinstance(key, Tracer) or key._is_known():
            return None
        if any(isinstance(leaf, np.ndarray) for leaf in leaves_of(self._items)):
            raise UnsupportedError(
                "a list of arrays cannot take an index that only the program knows. Use np.stack."
            )
        return key._trace

    def __getitem__(self, key: Any) -> Any:
        if not (trace := self._trace_of(key)):
            return self._items[key]
        if any(type(item) is list for item in self._items):  # a write to the copy would be lost
            raise UnsupportedError("a list of lists cannot take such an index. Use np.array.")
        return GrownList(trace, self._items)[key]

    def __setitem__(self, key: Any, item: Any) -> None:
        if self._trace_of(key) and type(self._items) is list:
            replace_list(self._items)
        self._items[key] = item

    def __delitem__(self, key: Any) -> None:
        del self._items[key]


class _Marker:
    """An item that lives as long as its list does."""


def with_lists(capture: Capture, roots: Sequence[Any], attempt: Callable[[Snapshot], T]) -> T:
    """Trace a region. Each plain list that it appends to first becomes a `GrownList`.

    If the attempt fails, all is as it was.
    """
    replaced: list[tuple[list[Slot], list[Any]]] = []
    try:
        while True:
            snapshot = Snapshot(capture)
            try:
                snapshot.take(*roots)
                return attempt(snapshot)
            except BaseException as error:
                snapshot.undo()
                if not isinstance(error, StartOver) or error.snapshot is not snapshot:
                    raise
                plain, slots = error.grown.pop(), snapshot.slots_holding(error.grown_id)
            finally:
                snapshot.release()
            grown = GrownList(capture.trace, items := list(plain))
            replaced.append((slots, items))
            for slot in slots:
                slot.set(grown)
            plain.append(_Marker())
            marker = weakref.ref(plain[-1])
            del plain
            if marker() and (gc.collect() < 0 or marker()):
                (plain,) = (x for x in gc.get_referrers(marker()) if type(x) is list)
                plain.pop()
                replaced[-1] = slots, plain
                raise UnsupportedError("it appends to a list that its caller or a tuple holds too")
    except BaseException:
        for slots, items in replaced:
            for slot in slots:
                slot.set(items)
        raise
