"""NumPy's memory in terms of values: a write to an array shows through all of its views.

A view remembers the steps that lead to it from its parent. Reading replays them on the parent's
current contents. Writing inverts them into a masked view of the update, and selects between that
and the old contents, so it fuses like any elementwise op.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import attrs

from treadle import InputError, UnsupportedError, ops
from treadle.ir import (
    Array,
    Gather,
    Index,
    Mask,
    Op,
    Shape,
    Value,
    Var,
    View,
    is_equal,
    is_less,
    reindex,
    stride,
    substitute,
    variables,
)

Step: TypeAlias = View | Gather  # a gather picks one position that the data gives
Order: TypeAlias = "frozenset[Memory] | None"
MayCopy: TypeAlias = Literal["reshape", "ravel"] | None
ROW_MAJOR: Order = frozenset()
READ_ONLY = "this array is read-only; write to a copy of it"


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
    _basis: Value | None = None  # the parent's contents when `_value` was made
    _users: weakref.WeakValueDictionary[int, Any] | None = None  # on a root, of its whole tree
    _splits: int = 0  # on a root: how many of its views have become copies
    _replayed: tuple[Memory, Value, int] | None = None  # the root as it was when last read through

    @classmethod
    def of_input(cls, value: Value) -> Memory:
        memory = cls(value, is_input=True)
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
        if self._unchanged_root():
            return self._value
        root, *views = reversed(list(self.lineage()))
        value = root._value
        for view in views:
            if view._basis is not value:
                view._basis, view._value = value, view._replay(value)
            value, view._replayed = view._value, (root, root._value, root._splits)
        return value

    @property
    def shape(self) -> Shape:
        return self._value.shape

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
        order = None if permutes else self.order
        view = Memory(value, order, self, tuple(steps), may_copy, basis=basis)
        view._replayed = (root := self.root), root._value, root._splits
        return view

    def is_same_view(self, other: Memory) -> bool:
        return (
            self.parent is not None
            and self.parent is other.parent
            and not (self.may_copy or other.may_copy)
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
        root, *views = reversed(list(self.lineage()))
        value = ops.reshape(ops.arange(root._value.type.size), root.shape)
        for view in views:
            value = view._replay(value)
        return value

    def _replay(self, value: Value) -> Value:
        """What this view would hold if its parent held `value`."""
        for step in self.steps:
            value = step.with_inputs([value, *step.inputs[1:]]).output()
        return value

    def write(self, update: Value) -> None:
        """Replace the contents with a value of the same type."""
        self._decide_copies()
        *views, root = self.lineage()
        if refusal := self._inherited_refusal():
            raise (InputError if refusal is READ_ONLY else UnsupportedError)(refusal)
        if 0 in self.shape:
            return
        lifted, mask = update, None
        for view in views:
            for step in reversed(view.steps):
                lifted, mask = _update_of_source(step, lifted, mask)
        if mask is not None:
            lifted = ops.elementwise(Op.SELECT, mask, lifted, root._value)
        root._value, root.constant = lifted, None
        if self.parent:
            self._value, self._basis, self._replayed = update, self.parent.value, None

    def _inherited_refusal(self) -> str | None:
        return next((memory.refusal for memory in self.lineage() if memory.refusal), None)

    def _decide_copies(self) -> None:
        """Decide between view and copy wherever this write could tell them apart."""
        root = self.root
        users = list(root._users.values()) if root._users else []
        lineages = [list(user._memory.lineage()) for user in users]
        own = list(self.lineage())
        if self._inherited_refusal() and any(memory.may_copy for memory in own):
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
        strides, shape = _row_major(root.shape), root.shape
        for view in views:
            found: list[Index] | None
            if view.may_copy:
                found = _reshaped(shape, strides, view.shape)
                if found and view.may_copy == "ravel" and not _is_contiguous(view.shape, found):
                    found = None
            else:
                found = strides
                for step in view.steps:
                    found = _stepped(step, found)
            if found is None:
                view._become_copy(root)
                root = view
            view.may_copy, shape = None, view.shape
            strides = _row_major(shape) if found is None else found
        return strides


def _is_step(node: object) -> bool:
    if isinstance(node, Gather):
        return not node.indices.shape
    return isinstance(node, View) and not node.mask


def _row_major(shape: Shape) -> list[Index]:
    strides: list[Index] = [1]
    for extent in shape[:0:-1]:
        strides.insert(0, strides[0] * extent)
    return strides[: len(shape)]


def _is_contiguous(shape: Shape, strides: Sequence[Index]) -> bool:
    triples = zip(shape, strides, _row_major(shape), strict=True)
    return all(is_equal(have, want) or is_less(extent, 2) for extent, have, want in triples)


def _stepped(step: Step, strides: list[Index]) -> list[Index]:
    if isinstance(step, Gather):
        return strides[: step.axis] + strides[step.axis + 1 :]
    moves = [[stride(index, axis) for index in step.indices] for axis in step.axes]
    if all(None not in move for move in moves):
        return [sum((m or 0) * s for m, s in zip(move, strides, strict=True)) for move in moves]
    found = _reshaped(step.source.shape, strides, step.types[0].shape)
    assert found is not None, "a reshape that may be a copy is marked so"
    return found


def _reshaped(shape: Shape, strides: Sequence[Index], target: Shape) -> list[Index] | None:
    """The strides of a reshape, or None if it merges axes that are not evenly spaced."""
    if any(is_equal(extent, 0) for extent in shape):
        return _row_major(target)
    runs: list[tuple[Index, Index]] = []  # lengths and strides, innermost first
    for extent, spacing in zip(shape[::-1], strides[::-1], strict=True):
        if runs and is_equal(runs[-1][0] * runs[-1][1], spacing):
            runs[-1] = runs[-1][0] * extent, runs[-1][1]
        elif not is_equal(extent, 1):
            runs.append((extent, spacing))
    found: list[Index] = []
    used: Index = 1
    for extent in target[::-1]:
        length, spacing = runs[0] if runs else (1, 1)
        found.insert(0, spacing * used)
        if is_equal(used := used * extent, length):
            runs, used = runs[1:], 1
        elif is_less(length, used):
            return None
    return found


def _update_of_source(step: Step, update: Value, mask: Value | None) -> tuple[Value, Value | None]:
    """An update of a step's result as one of its source, and where that one applies."""
    shape = step.inputs[0].shape
    if isinstance(step, Gather):
        positions = ops.arange(shape[step.axis])
        here = ops.elementwise(Op.EQ, positions, Gather(positions, step.indices, 0).output())
        here = ops.expand_dims(here, range(1, len(shape) - step.axis))
        if mask is not None:
            here = ops.elementwise(Op.AND, here, ops.expand_dims(mask, [step.axis]))
        spread = ops.broadcast_to(ops.expand_dims(update, [step.axis]), shape)
        return spread, ops.broadcast_to(here, shape)
    if step.is_reshape or _is_guarded_reshape(step):
        return ops.reshape(update, shape), None if mask is None else ops.reshape(mask, shape)

    def locate(out: tuple[Var, ...]) -> list[Index]:
        return _invert(step, out)[0]

    def inside(out: tuple[Var, ...]) -> Mask:
        return _invert(step, out)[1]

    lifted = ops.view(update, shape, locate, inside)
    if mask is not None:
        return lifted, ops.view(mask, shape, locate, inside)
    where = ops.view(ops.constant(True), shape, lambda _: (), inside)
    return lifted, where if isinstance(where.node, View) and where.node.mask else None


def _is_guarded_reshape(step: View) -> bool:
    """A reshape whose sizes agree only under a guard, as from `(n, m)` to `(6, 2)`."""
    source, target = step.source.type, step.types[0]
    if all(len(variables(i)) == 1 and stride(i, *variables(i)) == 1 for i in step.indices):
        return False  # `_invert` can do it, and needs no guard
    wanted = reindex(step.axes, target.shape, source.shape)
    spelled_alike = step.indices == tuple(substitute(index, {}) for index in wanted)
    return spelled_alike and is_equal(source.size, target.size)


def _invert(step: View, places: Sequence[Var]) -> tuple[list[Index], Mask]:
    """Which element of the view lies at a place in its source, and whether any does."""
    found: dict[Var, Index] = {}
    conditions: list[Index] = []
    for place, index in zip(places, step.indices, strict=True):
        new = list(variables(index).difference(found))
        if not new:
            exact = substitute(index, found)
            conditions += [place - exact, exact - place]
            continue
        spacing = stride(index, axis := new[0])
        if len(variables(index)) > 1 or not isinstance(spacing, int):
            raise InputError(READ_ONLY)
        distance = (place - substitute(index, {axis: 0})) * (1 if spacing > 0 else -1)
        spacing = abs(spacing)
        found[axis] = distance // spacing
        conditions += [distance, (axis.extent - 1) * spacing - distance, -(distance % spacing)]
    if not all(axis in found or is_equal(axis.extent, 1) for axis in step.axes):
        raise InputError(READ_ONLY)
    return [found.get(axis, 0) for axis in step.axes], tuple(conditions)
