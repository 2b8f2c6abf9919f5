"""Cut a loop nest into boxes in which every index is linear and every mask is settled.

Joins, rolls and padding test each element's position, and tiling divides it. In `np.roll(x, 3)`
the boxes are `[0, 3)` and `[3, n)`, and each is a plain copy. This is index-set splitting.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import attrs

from treadle.ir import (
    NEVER,
    Gather,
    Index,
    Iota,
    Least,
    Map,
    Op,
    Quotient,
    Remainder,
    Shape,
    Value,
    Var,
    View,
    axes_of,
    ceil_div,
    flatten,
    nonnegative,
    product,
    stride,
    subexpressions,
    substitute,
    variables,
)
from treadle.schedule import Domain, Element, Group

_THIN = 8  # neighbouring intervals stay together if the longest is this many times as long as each


@attrs.frozen(eq=False)
class Box:
    """The elements at `indices` of a group's outputs, for all values of `axes`."""

    group: Group
    axes: tuple[Var, ...]
    indices: tuple[Index, ...]

    @classmethod
    def whole(cls, group: Group) -> "Box":
        axes = axes_of(group.graph.outputs[0].shape)
        return cls(group, axes, tuple(axis + 0 for axis in axes))

    @property
    def shape(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    @functools.cached_property
    def values(self) -> tuple[Value, ...]:
        """The box's part of each output."""
        return tuple(View(y, self.axes, self.indices).output() for y in self.group.graph.outputs)

    @functools.cached_property
    def domain(self) -> Domain:
        return self.group.domain_of(self.values)

    @functools.cached_property
    def elements(self) -> list[Element]:
        """What an iteration computes or loads, without what the masks rule out."""
        return [element for element in self.domain.elements if element.mask != NEVER]

    @functools.cached_property
    def offsets(self) -> list[Index]:
        """Where an iteration stores, and then what it loads or counts."""
        shape = self.group.graph.outputs[0].shape
        offsets = [flatten(self.place(self.domain.dimensions), shape)]
        for value, indices, _ in self.elements:
            if value in self.group.sources:
                offsets.append(flatten(indices, value.shape))
            elif isinstance(iota := value.node, Iota):
                offsets.append(substitute(iota.index, dict(zip(iota.axes, indices, strict=True))))
        return offsets

    @functools.cached_property
    def conditions(self) -> list[Index]:
        return [*dict.fromkeys(c for element in self.elements for c in element.mask)]

    @property
    def gathers(self) -> bool:
        return any(isinstance(element.value.node, Gather) for element in self.elements)

    @property
    def gathers_along_rows(self) -> bool:
        """Whether each element of a row has its own index from the data, which vectors cannot."""
        last = [var for var in self.domain.dimensions if var.extent != 1][-1:]
        for value, indices, _ in self.elements:
            if isinstance(node := value.node, Gather):
                own = indices[node.axis : node.axis + len(node.indices.shape)]
                if any(variables(index).intersection(last) for index in own):
                    return True
        return False

    @property
    def code(self) -> int:
        """About how many statements an iteration has. The selects of a join leave none."""
        nodes = (element.value.node for element in self.elements)
        ops = sum(isinstance(node, Map) and node.op is not Op.SELECT for node in nodes)
        return ops + len(self.offsets)

    def place(self, at: Sequence[Index]) -> tuple[Index, ...]:
        """Where a position of the box lies in the outputs."""
        values = dict(zip(self.axes, at, strict=True))
        return tuple(substitute(index, values) for index in self.indices)

    def split(self, first: int) -> "Box":
        """The same elements. From axis `first` on, an axis that an index divides is two axes."""
        for axis in range(first, len(self.axes)):
            extent = self.shape[axis]
            for start, period in self._periods(axis):
                if start == 0 and extent % period == 0 and period not in (1, extent):
                    shape = (*self.shape[:axis], extent // period, period, *self.shape[axis + 1 :])
                    axes = axes_of(shape)
                    at = (*axes[:axis], axes[axis] * period + axes[axis + 1], *axes[axis + 2 :])
                    return Box(self.group, axes, self.place(at)).split(first)
        return self

    def cut(self, first: int) -> tuple[int, list["Box"]] | None:
        """The outermost axis from `first` on that can be cut, and the parts."""
        for axis in range(first, len(self.axes)):
            if len(edges := _edges(self._changes(axis), self.shape[axis])) > 2:
                return axis, [self._part(axis, *ends) for ends in itertools.pairwise(edges)]
        return None

    def _part(self, axis: int, start: Index, stop: Index) -> "Box":
        axes = axes_of((*self.shape[:axis], stop - start, *self.shape[axis + 1 :]))
        at = (*axes[:axis], axes[axis] + start, *axes[axis + 1 :])
        return Box(self.group, axes, self.place(at))

    @functools.cached_property
    def _parts_of_indices(self) -> list[Index]:
        indices = (*self.offsets, *self.conditions)
        return [*dict.fromkeys(part for index in indices for part in subexpressions(index))]

    def _periods(self, axis: int) -> Iterator[tuple[Index, Index]]:
        """For each division of the axis's variable: where a period starts, and its length."""
        var = self.domain.dimensions[axis]
        for part in self._parts_of_indices:
            if not isinstance(part, Quotient | Remainder) or variables(part.right):
                continue
            if variables(part.left) == {var} and stride(part.left, var) == 1:
                yield (var - part.left) % part.right, part.right

    def _changes(self, axis: int) -> Iterator[Index]:
        """The positions at which a condition turns, or at which whole periods start and end."""
        var, extent = self.domain.dimensions[axis], self.shape[axis]
        minima = (part for part in self._parts_of_indices if isinstance(part, Least))
        for condition in (*self.conditions, *(least.left - least.right for least in minima)):
            step = stride(condition, var)
            if variables(condition) == {var} and isinstance(step, int):
                first = substitute(condition, {var: 0})
                yield ceil_div(-first, step) if step > 0 else first // -step + 1
        for start, period in self._periods(axis):
            if isinstance(start, int) and isinstance(period, int) and isinstance(extent, int):
                yield from (start, extent - (extent - start) % period)


def _edges(changes: Iterator[Index], extent: Index) -> list[Index]:
    """Zero, the changes that are known to lie in order after it, and the extent."""
    edges: list[Index] = [0, extent]
    for change in changes:
        for k, (low, high) in enumerate(itertools.pairwise(edges), 1):
            if change not in edges and nonnegative(change - low) and nonnegative(high - change):
                edges.insert(k, change)
                break
    lengths = [high - low for low, high in itertools.pairwise(edges)]
    longest = max((length for length in lengths if isinstance(length, int)), default=0)
    is_thin = [isinstance(length, int) and length * _THIN < longest for length in lengths]
    inner = [edges[k] for k in range(1, len(lengths)) if not (is_thin[k - 1] and is_thin[k])]
    return [0, *inner, extent]


def is_small_part(part: Box, whole: Box, ratio: int) -> bool:
    """Whether it has at most one in `ratio` of the elements. An unknown extent counts as long."""

    def size(box: Box) -> Index:
        return product(extent if isinstance(extent, int) else 1024 for extent in box.shape)

    return nonnegative(size(whole) - ratio * size(part))
