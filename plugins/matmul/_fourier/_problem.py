"""A group with one Fourier op: how its kernels read the signal and store the results."""

import functools

import attrs

from treadle.ir import (
    Buffer,
    Expr,
    Index,
    KernelBuilder,
    Literal,
    Shape,
    Value,
    Var,
    flatten,
    unflatten,
)
from treadle.ops import Fourier
from treadle.plugins.matmul._fourier._butterflies import Point
from treadle.plugins.matmul._fourier._passes import Pass, passes_of
from treadle.schedule import Element, Elements, Group

Position = tuple[Index, ...]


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

    def _position(self, column: Position, number: Index) -> Position:
        return (*column[: self.node.axis], number, *column[self.node.axis :])

    def read(self, builder: KernelBuilder, column: Position, number: Index) -> Point:
        """A point of the signal, with the ops that are fused before the transform."""
        elements, at = Elements(builder, self.group.sources), self._position(column, number)
        return elements.get(self.node.real, at), elements.get(self.node.imag, at)

    def write(self, builder: KernelBuilder, column: Position, number: Index, point: Point) -> None:
        """Store what the group makes of a point of the spectrum."""

        def provide(element: Element) -> Expr:
            return point[element.value.index]

        providers = {**self.group.sources, **dict.fromkeys(self.node.outputs, provide)}
        elements = Elements(builder, providers)
        for value, buffer in self.group.results.items():
            for at in self._made_from(self._position(column, number), value):
                builder.store(buffer[at], elements.get(value, at))

    def _made_from(self, at: Position, output: Value) -> list[Position]:
        """An output has one element for each point, or two if it interleaves the parts."""
        count = 1 if output.type.size == self.node.real.type.size else 2
        if output.shape[: len(at)] == self.shape and len(output.shape) == len(at) + count - 1:
            return [at] if count == 1 else [(*at, 0), (*at, 1)]
        offset = flatten(at, self.shape)
        return [unflatten(count * offset + k, output.shape) for k in range(count)]

    def stores_pointwise(self, output: Value) -> bool:
        """Whether each element of an output needs just the point that `write` makes it from."""
        size = self.node.real.type.size
        if output.type.size not in (size, 2 * size):
            return False
        at, needed = tuple(Var(extent) + 0 for extent in self.shape), set[Index]()

        def provide(element: Element) -> Expr:
            needed.add(flatten(element.indices, self.shape))
            return Literal(0, element.value.dtype)

        providers = {**self.group.sources, **dict.fromkeys(self.node.outputs, provide)}
        elements = Elements(KernelBuilder(), providers)
        for place in self._made_from(at, output):
            elements.get(output, place)
        return needed == {flatten(at, self.shape)}
