"""A group with one Fourier op: how its kernels read the signal and store the results."""

import functools
from collections.abc import Callable

import attrs

from treadle.ir import (
    Buffer,
    Expr,
    Index,
    Interleave,
    KernelBuilder,
    Literal,
    Mask,
    Shape,
    Value,
    Var,
    flatten,
    product,
    substitute,
    unflatten,
)
from treadle.ops import Fourier
from treadle.plugins.matmul._fourier._butterflies import Point
from treadle.plugins.matmul._fourier._passes import Pass, passes_of
from treadle.schedule import Element, Elements, Group, Provider

Position = tuple[Index, ...]
Spectrum = Callable[[Index, int, Mask], Expr]
"""A transformed point of a column, by its number and part. It matters where the mask holds."""


@attrs.frozen(eq=False)
class Problem:
    """A *column* is one transform. Its position has an index for each of the other axes."""

    group: Group
    node: Fourier

    @property
    def shape(self) -> Shape:
        return self.node.real.shape

    @property
    def columns(self) -> Shape:
        return self.shape[: self.node.axis] + self.shape[self.node.axis + 1 :]

    @functools.cached_property
    def roots(self) -> Buffer:
        return Buffer(self.node.real.dtype, (self.node.length, 2), label="roots")

    @functools.cached_property
    def passes(self) -> list[Pass]:
        return passes_of(self.node.length, self.roots)

    @functools.cached_property
    def results(self) -> dict[Value, Buffer]:
        """The group's outputs, with complex ones spelled in ops that `Elements` can compute."""
        return {
            value.node.decompose()[0] if isinstance(value.node, Interleave) else value: buffer
            for value, buffer in self.group.results.items()
        }

    def _position(self, column: Position, number: Index) -> Position:
        return (*column[: self.node.axis], number, *column[self.node.axis :])

    def read(self, builder: KernelBuilder, column: Position, number: Index) -> Point:
        """A point of the signal, with the ops that are fused before the transform."""
        elements, at = Elements(builder, self.group.sources), self._position(column, number)
        return elements.get(self.node.real, at), elements.get(self.node.imag, at)

    def _elements(self, builder: KernelBuilder, provide: Provider) -> Elements:
        transformed: dict[Value, Provider] = dict.fromkeys(self.node.outputs, provide)
        return Elements(builder, {**self.group.sources, **transformed})

    @functools.cached_property
    def result_shape(self) -> Shape:
        """The op's shape, with the length that the group's first output has along its axis."""
        output, axis = self.group.graph.outputs[0].shape, self.node.axis
        if len(output) > axis:
            shape = (*self.columns[:axis], output[axis], *self.columns[axis:])
            if output in (shape, (*shape, 2)):
                return shape
        return self.shape

    def write(
        self, builder: KernelBuilder, column: Position, number: Index, read: Spectrum
    ) -> None:
        """Store the results at one position of `result_shape`."""

        def provide(element: Element) -> Expr:
            return read(element.indices[self.node.axis], element.value.index, element.mask)

        elements = self._elements(builder, provide)
        for value, buffer in self.results.items():
            for at in self._places(self._position(column, number), value):
                builder.store(buffer[at], elements.get(value, at))

    def _places(self, at: Position, output: Value) -> list[Position]:
        """An output has one element for each position, or two if it interleaves the parts."""
        shape = self.result_shape
        if output.shape in (shape, (*shape, 2)):
            return [at] if output.shape == shape else [(*at, 0), (*at, 1)]
        count = 1 if output.type.size == product(shape) else 2
        # A reshape simplifies only on variables that have the true ranges.
        axes = tuple(map(Var, shape))
        places = (unflatten(count * flatten(axes, shape) + k, output.shape) for k in range(count))
        values = dict(zip(axes, at, strict=True))
        return [tuple(substitute(index, values) for index in place) for place in places]

    def can_store(self, output: Value, *, pointwise: bool) -> bool:
        """Whether `write` needs only its own column for an output, or only its own point."""
        shape, axis = self.result_shape, self.node.axis
        if output.type.size not in (product(shape), 2 * product(shape)):
            return False
        at, needed = tuple(Var(extent) + 0 for extent in shape), set[Position]()

        def provide(element: Element) -> Expr:
            needed.add(element.indices)
            return Literal(0, element.value.dtype)

        elements = self._elements(KernelBuilder(), provide)
        for place in self._places(at, output):
            elements.get(output, place)
        if pointwise:
            return shape == self.shape and needed == {at}
        return {(*p[:axis], at[axis], *p[axis + 1 :]) for p in needed} == {at}
