"""The loop nests of an update: over the written elements alone, or with the border around them."""

import contextlib
from collections.abc import Mapping, Sequence

import attrs

from treadle.ir import (
    Buffer,
    Holds,
    Index,
    Mask,
    Update,
    Value,
    at_least,
    at_most,
    below,
    flatten,
    nonnegative,
    product,
    simplify_mask,
    sizes_in,
    substitute,
    variables,
)
from treadle.plugins.elementwise._nest import CHUNK, Nest, Span
from treadle.schedule import Elements, Provider

_WIDEST_BORDER = 16  # elements on both sides together, along an axis of unknown length


def written(node: Update, at: Sequence[Index]) -> tuple[Index, ...]:
    """Where an element of the value goes."""
    values = dict(zip(node.axes, at, strict=True))
    return tuple(substitute(index, values) for index in node.indices)


def interior_corner(node: Update) -> tuple[Index, ...] | None:
    """Where the value starts, if it is a box that fills all of the base but a border."""
    shape, inner = node.base.shape, node.value.shape
    if len(shape) != len(inner) or not shape or shape == inner:
        return None
    corner = written(node, [0] * len(inner))
    boxed = (start + substitute(axis, {}) for start, axis in zip(corner, node.axes, strict=True))
    if tuple(boxed) != node.indices:
        return None
    pairs = list(zip(shape, inner, strict=True))
    known = [pair for pair in pairs if isinstance(pair[0], int) and isinstance(pair[1], int)]
    is_most = nonnegative(2 * product(b for _, b in known) - product(a for a, _ in known))
    is_thin = all(nonnegative(b + _WIDEST_BORDER - a) for a, b in pairs if (a, b) not in known)
    return corner if is_most and is_thin else None


@attrs.frozen
class UpdateLoops:
    """Adds the statements of one update to a kernel."""

    nest: Nest
    node: Update
    providers: Mapping[Value, Provider]
    result: Buffer

    def written_part(self) -> None:
        node = self.node
        domain = self.nest.group.domain_of((node.value,))
        target = written(node, [var + 0 for var in domain.dimensions])
        indices = [flatten(target, node.base.shape), *self._bounds(target)]
        indices += [
            flatten(e.indices, e.value.shape) for e in domain.elements if e.value is node.base
        ]
        with self.nest.each_element(
            domain, indices, lambda at: self._bounds(written(node, at))
        ) as at:
            self._store(written(node, at), node.value, at)

    def with_border(self, corner: Sequence[Index]) -> None:
        """Write every element of the result, from the value if it has one and else from the base.

        On a CPU, the thread that computes a row also copies its ends, which share its cache lines.
        """
        nest, base, value = self.nest, self.node.base, self.node.value
        if nest.on_gpu:
            outer, columns = nest.spans(base.shape), None
        else:
            *outer, columns = self._cpu_spans()
        with contextlib.ExitStack() as loops:
            row = [loops.enter_context(nest.axis(span)) for span in outer]
            at = [place - start for place, start in zip(row, corner, strict=False)]
            inside: Mask = ()
            for place, extent in zip(at, value.shape, strict=False):
                inside += at_least(place, 0) + below(place, extent)
            with nest.builder.when(inside := simplify_mask(inside)):
                self._row(row, value, at, columns, corner[-1])
            if inside:
                with nest.builder.when(~Holds(inside)):
                    self._row(row, base, row, columns, corner[-1])
            if columns:
                self._ends(row, columns, corner[-1])

    def _cpu_spans(self) -> list[Span]:
        """All the base's rows, and the value's columns. Even no columns have a border."""
        rows, width = self.node.base.shape[:-1], self.node.value.shape[-1]
        if isinstance(width, int) or rows:
            return self.nest.spans((*rows, width), whole_rows=not isinstance(width, int))
        return [Span(self.nest.builder.group(width // CHUNK + 1) * CHUNK, CHUNK, width)]

    def _row(
        self,
        row: Sequence[Index],
        source: Value,
        at: Sequence[Index],
        columns: Span | None,
        left: Index,
    ) -> None:
        """The columns that the update has. Without any, `row` is one element."""
        if columns is None:
            self._store(row, source, at)
            return
        with self.nest.columns(columns) as column:
            target = (*row, left + column)
            with self.nest.builder.when(below(column, columns.extent) + self._bounds(target)):
                self._store(target, source, target if source is self.node.base else (*at, column))

    def _ends(self, row: Sequence[Index], columns: Span, left: Index) -> None:
        """The first group of a row copies what lies to the left and to the right of the value."""
        builder, base, right = self.nest.builder, self.node.base, left + columns.extent
        for first, count in ((0, left), (right, base.shape[-1] - right)):
            with builder.when(at_most(columns.start, 0)), builder.loop(count) as step:
                target = (*row, first + step)
                with builder.when(self._bounds(target)):
                    self._store(target, base, target)

    def _store(self, target: Sequence[Index], source: Value, at: Sequence[Index]) -> None:
        element = Elements(self.nest.builder, self.providers).get(source, tuple(at))
        self.nest.builder.store(self.result[tuple(target)], element)

    def _bounds(self, target: Sequence[Index]) -> Mask:
        """That the indices stay inside their axes, where the race checker might not see it.

        An update promises this, but a slice of a symbolic axis hides it in minima and quotients.
        """
        conditions: Mask = ()
        node = self.node
        for index, own, extent in list(zip(target, node.indices, node.base.shape, strict=True))[1:]:
            if any(map(sizes_in, (own, extent, *(var.extent for var in variables(own))))):
                conditions += at_least(index, 0) + below(index, extent)
        return conditions
