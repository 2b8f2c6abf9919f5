"""NumPy's memory in terms of values: a write to an array shows through all of its views.

A view remembers the steps that lead to it from its parent. Reading replays them on the parent's
current contents. Writing gives the root of the views new contents.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from treadle import InputError, UnsupportedError, ops
from treadle.ir import (
    Array,
    Gather,
    Index,
    Input,
    Op,
    Shape,
    Value,
    View,
    is_equal,
    is_run_time,
    sizes_of,
)
from treadle.plugins.numpy._introspection._frames import current_place
from treadle.plugins.numpy._tracer import _strides, _writes
from treadle.plugins.numpy._tracer._journal import Journal, is_in_region, next_serial, open_journals
from treadle.plugins.numpy._tracer._writes import READ_ONLY, Step

Order: TypeAlias = "frozenset[Memory] | None"
MayCopy: TypeAlias = Literal["reshape", "ravel"] | None
ROW_MAJOR: Order = frozenset()
_MOST_SELECTS = 4  # in a row, on an array that is not in memory: enough for the edges of a grid
Behind: TypeAlias = "tuple[tuple[Memory | None, Value | None], ...]"
"""The aliases of a root that have been written since it was, each with whether it is that root."""
_LOST: Behind = ((None, None),)
_MAY_BE_SHARED = (
    "a loop or a branch may have left two names for the same memory, and one is needed after the"
    " write to the other at {}. Assign a copy, as in 'a = b.copy()', or write 'a[...] = b'."
)


class Contents(NamedTuple):
    """All of a root that a loop or a branch can change."""

    value: Value
    constant: Array | None
    selects: int
    aliases: dict[Memory, Value | None]
    behind: Behind

    @property
    def is_lost(self) -> bool:
        return self.behind is _LOST


@attrs.define(eq=False, repr=False)
class Memory:
    """The elements of one array, which are its own or some of a parent's."""

    _value: Value
    order: Order = ROW_MAJOR
    """NumPy would lay it out in row-major order if these inputs are. None stands for unknown."""
    parent: Memory | None = None
    steps: tuple[Step, ...] = ()
    may_copy: MayCopy = None
    """The function that made it, until a write forces the choice between a view and a copy."""
    refusal: str | None = None
    """Why neither it nor its views can be written."""
    constant: Array | None = None
    """The contents, if they are small and the same in every call."""
    is_input: bool = False
    must_be_contiguous: bool = False
    part: Callable[[Value], Value] | None = None
    """`ops.real` or `ops.imag`, if it is that part of its parent."""
    _basis: Value | None = None  # the parent's contents when `_value` was made
    _users: weakref.WeakValueDictionary[int, Any] | None = None  # on a root, of its whole tree
    _splits: int = 0  # on a root: how many of its views have become copies
    _selects: int = 0  # on a root: how many small writes in a row have become selects
    _replayed: tuple[Memory, Value, int] | None = None  # the root as it was when last read through
    serial: int = attrs.Factory(next_serial)
    aliases: dict[Memory, Value | None] = attrs.Factory(dict)
    """On a root, the others that it may overlap. With each is whether it is that one, if known."""
    behind: Behind = ()
    _overtaken_at: str = ""

    @classmethod
    def of_input(cls, value: Value) -> Memory:
        memory = cls(value, is_input=True, serial=-1)  # it is older than any body that meets it
        memory.order = frozenset([memory])
        return memory

    def lineage(self) -> Iterator[Memory]:
        memory: Memory | None = self
        while memory:
            yield memory
            memory = memory.parent

    @property
    def root(self) -> Memory:
        return self._unchanged_root() or list(self.lineage())[-1]

    def _unchanged_root(self) -> Memory | None:
        """The root, if `_value` is up to date. Otherwise a chain of views takes quadratic time."""
        if self.parent is None:
            return self
        if self._replayed is None:
            return None
        root, value, splits = self._replayed
        return root if root._value is value and root._splits == splits else None

    @property
    def value(self) -> Value:
        if (root := self.root).behind:
            root._catch_up()
        if self._unchanged_root():
            return self._value
        root, *views = reversed(list(self.lineage()))
        value = root._value
        for view in views:
            if view._basis is not value:
                view._basis, view._value = value, _writes.replay(view.steps, value)
                view._value = view.part(view._value) if view.part else view._value
            value, view._replayed = view._value, (root, root._value, root._splits)
        return value

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def contents(self) -> Contents:
        return Contents(self._value, self.constant, self._selects, self.aliases, self.behind)

    def restore(self, contents: Contents) -> None:
        self._value, self.constant, self._selects, self.aliases, self.behind = contents

    def change(self, contents: Contents) -> None:
        for journal in open_journals():
            if self.serial < journal.start:
                journal.before.setdefault(self, self.contents)
        self.restore(contents)

    def replace(self, value: Value) -> None:
        """Give a root the contents that a region has left in it. Its aliases are seen to apart."""
        self.change(Contents(value, None, 0, self.aliases, ()))

    def link(self, other: Memory, is_same: Value | None) -> None:
        if other is not self:
            is_whole = self.aliases.get(other, is_same) and is_same and self._has_shape(other.shape)
            flag = is_same if is_whole else None
            for one, alias in ((self, other), (other, self)):
                one.change(one.contents._replace(aliases={**one.aliases, alias: flag}))

    def _has_shape(self, shape: Shape) -> bool:
        """The symbolic extents of two arguments are spelled apart until a guard equates them."""
        return len(shape) == len(self.shape) and all(
            a == b or (not is_run_time(a - b) and is_equal(a, b))
            for a, b in zip(self.shape, shape, strict=True)
        )

    def fall_behind(self, news: Behind) -> None:
        entries = (*(old for old in self.behind if old not in news), *news)
        behind = _LOST if any(flag is None for _, flag in entries) else entries
        if behind != self.behind:
            self.change(self.contents._replace(behind=behind, constant=None))

    def _catch_up(self) -> None:
        value = self._value
        for alias, is_same in self.behind:
            if alias is None or is_same is None:
                raise UnsupportedError(_MAY_BE_SHARED.format(self._overtaken_at.removesuffix(": ")))
            value = ops.where(is_same, alias.value, value)
        self.replace(value)

    def settle(self, journal: Journal) -> None:
        """At the end of a body, catch up unless the aliases outlast it and this is as it was."""
        outlast = all(alias and alias.serial < journal.start for alias, _ in self.behind)
        if self.behind and not (outlast and self._value is journal.before[self].value):
            try:
                self._catch_up()
            except UnsupportedError:
                self.fall_behind(_LOST)

    def _store(self, value: Value) -> None:
        """Give a root its contents after a write."""
        for journal in open_journals():
            journal.written.add(self)
        self.change(self.contents._replace(value=value, constant=None))
        for alias, is_same in self.aliases.items():
            alias._overtaken_at = current_place()
            alias.fall_behind(((self, is_same),))

    def add_user(self, user: object) -> None:
        """Note an object whose `_memory` this is, for as long as it lives."""
        root = self.root
        if root._users is None:
            root._users = weakref.WeakValueDictionary()
        root._users[id(user)] = user

    def view(
        self, value: Value, *, permutes: bool = False, may_copy: MayCopy = None
    ) -> Memory | None:
        """The memory of `value`, if views alone make it from the current contents."""
        basis, steps, source = self.value, list[Step](), value
        while source is not basis:
            if not _is_step(node := source.node):
                return None
            steps.insert(0, node)  # type: ignore[arg-type]
            source = node.inputs[0]
        if any(is_run_time(size) for step in steps for size in sizes_of(step)):
            self.root.constant = None  # or the view would pass for a constant
        order = None if permutes else self.order
        view = Memory(value, order, self, tuple(steps), may_copy, basis=basis)
        view._replayed = (root := self.root), root._value, root._splits
        return view

    def view_of_part(self, part: Callable[[Value], Value]) -> Memory:
        return Memory(part(self.value), self.order, self, part=part, basis=self.value)

    def _inherited_part(self) -> Callable[[Value], Value] | None:
        if self._value.dtype is self.root._value.dtype:
            return None
        return next(memory.part for memory in self.lineage() if memory.part)

    def is_same_view(self, other: Memory) -> bool:
        return (
            self.parent is not None
            and self.parent is other.parent
            and not (self.may_copy or other.may_copy)
            and self.part is other.part
            and [(s.attributes, s.inputs[1:]) for s in self.steps]
            == [(s.attributes, s.inputs[1:]) for s in other.steps]
        )

    def shares_root(self, other: Memory) -> bool:
        """Whether a write to this could show in the other."""
        if self.root is not other.root:
            return False
        self._decide_copies()
        return self.root is other.root

    def offsets(self) -> Value:
        """For each element, its place in the root, in row-major order."""
        return _writes.offsets(self._steps_from_root(), self.root.shape)

    def _steps_from_root(self) -> list[Step]:
        return [step for view in reversed(list(self.lineage())) for step in view.steps]

    def write(self, new: Value, *, must_fuse: bool) -> None:
        """Replace the contents with a value of the same type. `must_fuse` rules out an update."""
        root, steps = self._root_to_write(), self._steps_from_root()
        if 0 in self.shape:
            return
        stored = new
        if part := self._inherited_part():  # the other part stays as it is
            old = _writes.replay(steps, root._value)
            stored = ops.complex(*(new if p is part else p(old) for p in (ops.real, ops.imag)))
        is_small = not must_fuse and _writes.is_small_part(self.shape, root.shape)
        # An argument is written back anyway, and an update leaves the rest of it alone.
        is_slice = root.is_input and not (must_fuse or is_small or is_in_region())
        is_slice = is_slice and _writes.suits_an_update(root._value, steps, stored)
        if ((is_small or is_slice) and root._prefers_updates()) or (steps and is_in_region()):
            root._store(_writes.by_update(root._value, steps, stored))
        else:
            root._store(_writes.by_select(root._value, steps, stored))
            root._selects = root._selects + 1 if is_small else 0
        if self.parent:
            self._value, self._basis, self._replayed = new, self.parent.value, None

    def put_points(
        self, indices: Sequence[Value], new: Value, op: Op | None, *, must_fuse: bool
    ) -> None:
        """Change the contents as `ops.put_points` does."""
        root, steps = self._root_to_write(), self._steps_from_root()
        is_whole = all(isinstance(step, View) and step.is_reshape for step in steps)
        if (
            is_whole
            or self._inherited_part()
            or 0 in (*self.shape, *new.shape)
            or not _writes.is_small_part(new.shape, self.shape)
        ):
            self.write(ops.put_points(self.value, indices, new, op), must_fuse=must_fuse)
            return
        places = ops.take_points(self.offsets(), indices)
        root._store(_writes.at_offsets(root._value, steps, places, new, op))

    def _root_to_write(self) -> Memory:
        self._decide_copies()
        if refusal := self.write_refusal():
            raise (InputError if refusal is READ_ONLY else UnsupportedError)(refusal)
        if self.root.behind:
            self.root._catch_up()
        return self.root

    def _prefers_updates(self) -> bool:
        """Whether this root is in memory anyway, or its selects are turning into a long chain."""
        is_untouched = self.is_input and isinstance(self._value.node, Input)
        return is_untouched or _writes.is_updated(self._value) or self._selects >= _MOST_SELECTS

    def write_refusal(self) -> str | None:
        return next((memory.refusal for memory in self.lineage() if memory.refusal), None)

    def _decide_copies(self) -> None:
        """Decide between view and copy wherever this write could tell them apart."""
        root = self.root
        users = list(root._users.values()) if root._users else []
        lineages = [list(user._memory.lineage()) for user in users]
        own = list(self.lineage())
        if self.write_refusal() and any(memory.may_copy for memory in own):
            self._decide_read_only(own)
        for lineage in [[root], *lineages] if root.is_input else lineages:
            between = [m for m in own if m not in lineage] + [m for m in lineage if m not in own]
            for memory in between:
                if memory.may_copy and memory.root is self.root:
                    memory._strides()
        for user in users:
            if user._memory.root is not root:
                assert root._users is not None
                del root._users[id(user)]
                user._memory.add_user(user)

    def _decide_read_only(self, own: list[Memory]) -> None:
        """A reshape of a read-only view can be written if, and only if, NumPy made it a copy."""
        first, *others = (memory for memory in own if memory.may_copy)
        below = own[: own.index(first) + 1]
        if others or any(memory.refusal for memory in below):
            self._strides()
        elif own[-1].order is None and len(own[-1].shape) > 1:
            first._become_copy(own[-1])  # in any layout in which NumPy can run this write
        else:
            self._strides(needs_layout=False)

    def _become_copy(self, root: Memory) -> None:
        self._value, self.parent, self.steps = self.value, None, ()
        self.order, self.refusal, self.may_copy, self._replayed = ROW_MAJOR, None, None, None
        root._splits += 1

    def _strides(self, *, needs_layout: bool = True) -> list[Index]:
        """The strides in elements. On the way, each reshape that NumPy would copy becomes one."""
        root, *views = reversed(list(self.lineage()))
        if root.order is None and len(root.shape) > 1:
            raise UnsupportedError(
                "whether this write shows through a reshape depends on how NumPy happens to lay"
                " out an array. Call .copy() on that array before you reshape it."
            )
        for source in root.order or ():
            source.must_be_contiguous |= needs_layout
        strides, shape = _strides.row_major(root.shape), root.shape
        for view in views:
            found: list[Index] | None
            if view.may_copy:
                found = _strides.reshaped(shape, strides, view.shape)
                if (
                    found
                    and view.may_copy == "ravel"
                    and not _strides.is_contiguous(view.shape, found)
                ):
                    found = None
            else:
                found = [2 * stride_ for stride_ in strides] if view.part else strides
                for step in view.steps:
                    found = _strides.stepped(step, found)
            if found is None:
                view._become_copy(root)
                root = view
            view.may_copy, shape = None, view.shape
            strides = _strides.row_major(shape) if found is None else found
        return strides


def _is_step(node: object) -> bool:
    if isinstance(node, Gather):
        return not node.indices.shape
    return isinstance(node, View) and not node.mask
