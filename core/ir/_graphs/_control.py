"""The nodes that a plan carries out itself: loops, branches, and the binding of run-time sizes.

A body is a closed graph, which lists in `sizes` all the sizes that it takes from outside. A node
may give a result an extent that the graph around it does not know. It then `binds` that size, and
only a `Stage` may read the result.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Self

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir._failure import Failure, check_error
from treadle.ir._graphs._graph import Graph, Node, Value
from treadle.ir._graphs._primitives import Fused, Opaque
from treadle.ir._indices._addressing import evaluate_index
from treadle.ir._indices._index import Index, Size, sizes_in
from treadle.ir._indices._run_time import Requirement
from treadle.ir._types import Array, DType, TensorType

Types = tuple[TensorType, ...]
FLAG = TensorType(DType.BOOL, ())
COUNT = TensorType(DType.INT64, ())
NEGATIVE_SIZE = Failure("a size that the data decides is negative")
"""How a `BindSize` fails if it has no place."""


@attrs.frozen
class Control(Opaque):
    """A node that decides what runs. It is never fused, folded or moved to `prepare`."""

    _is_control: ClassVar[bool] = True

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return ()

    def with_bodies(self, bodies: Sequence[Graph]) -> Self:
        """This node with other bodies, which must have the same interfaces."""
        return self

    @property
    def arguments(self) -> tuple[Value, ...]:
        """The operand for each input of a body."""
        return self.inputs

    @property
    def binds(self) -> tuple[Size, ...]:
        """The sizes in its results to which it gives their values."""
        raise NotImplementedError

    @property
    def needs(self) -> frozenset[Size]:
        """The sizes that the graph around it must know."""
        raise NotImplementedError


@attrs.frozen
class BindSize(Control):
    """Give `size` the value of an int64 scalar. The result is empty, of shape `(size, 0)`."""

    name: ClassVar[str] = "bind-size"
    _is_located: ClassVar[bool] = True

    count: Value
    size: Size
    place: str = attrs.field(default="", kw_only=True)
    """The start of its error's message. `located` fills it in."""

    @property
    def failure(self) -> Failure:
        return attrs.evolve(NEGATIVE_SIZE, message=self.place + NEGATIVE_SIZE.message)

    def infer(self) -> Types:
        if self.count.type != COUNT:
            raise IRError(f"a size is bound to a value of type {COUNT}, not {self.count.type}")
        return (TensorType(DType.BOOL, (self.size, 0)),)

    @property
    def binds(self) -> tuple[Size, ...]:
        return (self.size,)

    @property
    def needs(self) -> frozenset[Size]:
        return frozenset()

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        if (count := int(operands[0])) < 0:
            raise check_error(self.failure)
        return [np.empty((count, 0), np.bool_)]


@attrs.frozen
class Stage(Control):
    """A body that may also use each size which is an extent of an operand.

    The call fails, before the body runs, unless all of `requirements` hold.
    """

    name: ClassVar[str] = "stage"

    body: Graph
    operands: tuple[Value, ...]
    requirements: tuple[Requirement, ...] = ()

    def infer(self) -> Types:
        _check_arguments(self, self.body, self.operands)
        for requirement in self.requirements:
            if not sizes_in(requirement.index).issubset(self.body.sizes):
                raise IRError("a requirement of a stage uses a size that its body does not list")
        return _types(self.body.outputs)

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_bodies(self, bodies: Sequence[Graph]) -> Self:
        return attrs.evolve(self, body=bodies[0])

    @property
    def binds(self) -> tuple[Size, ...]:
        extents = (extent for type_ in self.types for extent in type_.shape)
        used = {size: None for extent in extents for size in in_order(sizes_in(extent))}
        return tuple(size for size in used if size not in self.body.sizes)

    @property
    def needs(self) -> frozenset[Size]:
        given = {extent for operand in self.operands for extent in operand.shape}
        return frozenset(size for size in self.body.sizes if size not in given)

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        known = {**sizes, **_extents(self.body.inputs, operands)}
        for requirement in self.requirements:
            if evaluate_index(requirement.index, known) < 0:
                raise check_error(requirement.failure)
        return self.body.evaluate(operands, known)


@attrs.frozen
class Loop(Control):
    """Run `body` with `counter` at 0, 1, 2 and so on, at most `trips` times.

    The body's first inputs are the carried values. They start as the first operands, become the
    body's outputs after each trip, and end as the results. The other operands stay as they are.
    With `tested`, the first carried value is a bool scalar, and a trip starts only if it is true.

    A carried value may change its shape. Its input then has a size of its own on that axis.
    """

    name: ClassVar[str] = "loop"

    body: Graph
    operands: tuple[Value, ...]
    counter: Size
    trips: Index | None = None
    tested: bool = False

    def infer(self) -> Types:
        carried = len(self.body.outputs)
        if not 0 < carried <= len(self.body.inputs) == len(self.operands):
            raise IRError("a loop needs an operand for each input, and an input for each output")
        if _types(self.operands[carried:]) != _types(self.body.inputs[carried:]):
            raise IRError("the operands of a loop do not match its body")
        types = _types(self.body.inputs[:carried])
        if self.tested and types[0] != FLAG:
            raise IRError(f"a tested loop carries a value of type {FLAG} first, not {types[0]}")
        if self.trips is None and not self.tested:
            raise IRError("a loop needs a number of trips, or must be tested")
        self._check_carried()
        return types

    def _check_carried(self) -> None:
        changing: dict[Index, tuple[Index, Index]] = {**self.changing}  # type: ignore[dict-item]
        for given, inner, made in self._carried():
            for side, value in enumerate((given, made)):
                shape = tuple(changing[e][side] if e in changing else e for e in inner.shape)
                if value.type != TensorType(inner.dtype, shape):
                    raise IRError(f"a loop cannot carry {value.type} as {inner.type}")
        own = {self.counter, *changing}
        outside = [self.trips or 0, *(e for operand in self.operands for e in operand.shape)]
        if self.counter in changing or any(own & sizes_in(index) for index in outside):
            raise IRError("a loop's counter or changing size is also used outside its body")
        for _, inner, _ in self._carried():
            if any(own & sizes_in(extent) for extent in inner.shape if extent not in changing):
                raise IRError(f"an extent of {inner.type} changes, so it must be a size by itself")

    def _carried(self) -> Iterator[tuple[Value, Value, Value]]:
        return zip(self.operands, self.body.inputs, self.body.outputs, strict=False)

    @property
    def changing(self) -> dict[Size, tuple[Index, Index]]:
        """Each size of a carried value that changes, with its first value and its next one."""
        return {
            extent: (first, following)
            for given, inner, made in self._carried()
            for first, extent, following in zip(given.shape, inner.shape, made.shape, strict=False)
            if isinstance(extent, Size) and extent != first
        }

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_bodies(self, bodies: Sequence[Graph]) -> Self:
        return attrs.evolve(self, body=bodies[0])

    @property
    def binds(self) -> tuple[Size, ...]:
        return tuple(self.changing)

    @property
    def needs(self) -> frozenset[Size]:
        outside = sizes_in(self.trips or 0) | _sizes_of(self.operands)
        return outside | (frozenset(self.body.sizes) - {self.counter, *self.changing})

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        count = len(self.types)
        carried, trip = list(operands[:count]), 0
        trips = np.inf if self.trips is None else evaluate_index(self.trips, sizes)
        while trip < trips and (not self.tested or carried[0]):
            known = {**sizes, **_extents(self.body.inputs[:count], carried), self.counter: trip}
            carried = self.body.evaluate([*carried, *operands[count:]], known)
            trip += 1
        return carried


@attrs.frozen
class Cond(Control):
    """The outputs of `then` if a bool scalar is true, and else of `otherwise`. Only that one runs.

    `sizes` has a size for each distinct pair of extents in which the two differ, in order.
    """

    name: ClassVar[str] = "cond"

    condition: Value
    operands: tuple[Value, ...]
    then: Graph
    otherwise: Graph
    sizes: tuple[Size, ...] = ()

    def infer(self) -> Types:
        if self.condition.type != FLAG:
            raise IRError(f"a condition must be of type {FLAG}, not {self.condition.type}")
        for body in self.bodies:
            _check_arguments(self, body, self.operands)
        pairs = differing_extents(self.then.outputs, self.otherwise.outputs)
        if len(pairs) != len(set(self.sizes)) or len(pairs) != len(self.sizes):
            raise IRError(f"the branches differ in {len(pairs)} extents, and need a size for each")
        merged = dict(zip(pairs, self.sizes, strict=True))
        return tuple(
            TensorType(
                a.dtype, tuple(merged.get(p, p[0]) for p in zip(a.shape, b.shape, strict=True))
            )
            for a, b in zip(self.then.outputs, self.otherwise.outputs, strict=True)
        )

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def with_bodies(self, bodies: Sequence[Graph]) -> Self:
        return attrs.evolve(self, then=bodies[0], otherwise=bodies[1])

    @property
    def arguments(self) -> tuple[Value, ...]:
        return self.operands

    @property
    def binds(self) -> tuple[Size, ...]:
        return self.sizes

    @property
    def needs(self) -> frozenset[Size]:
        return frozenset((*self.then.sizes, *self.otherwise.sizes)) | _sizes_of(self.operands)

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        return (self.then if operands[0] else self.otherwise).evaluate(operands[1:], sizes)


def differing_extents(
    then: Sequence[Value], otherwise: Sequence[Value]
) -> list[tuple[Index, Index]]:
    """The distinct pairs of extents in which two branches' results differ, in order."""
    if len(then) != len(otherwise):
        raise IRError(f"one branch has {len(then)} results, and the other {len(otherwise)}")
    pairs: dict[tuple[Index, Index], None] = {}
    for a, b in zip(then, otherwise, strict=True):
        if a.dtype is not b.dtype or len(a.shape) != len(b.shape):
            raise IRError(f"one branch gives {a.type} where the other gives {b.type}")
        pairs.update({(x, y): None for x, y in zip(a.shape, b.shape, strict=True) if x != y})
    return list(pairs)


def nested_nodes(graph: Graph) -> Iterator[Node]:
    """The graph's nodes, each followed by those of its bodies. A fusion group has a body too."""
    for node in graph.nodes:
        yield node
        if isinstance(node, Control | Fused):
            for body in node.bodies if isinstance(node, Control) else (node.body,):
                yield from nested_nodes(body)


def in_order(sizes: frozenset[Size] | set[Size]) -> tuple[Size, ...]:
    """In the order in which they were made, which is the same in every process."""
    return tuple(sorted(sizes, key=lambda size: size._serial))


def _types(values: Sequence[Value]) -> Types:
    return tuple(value.type for value in values)


def _sizes_of(values: Sequence[Value]) -> frozenset[Size]:
    return frozenset(size for value in values for e in value.shape for size in sizes_in(e))


def _check_arguments(node: Node, body: Graph, operands: Sequence[Value]) -> None:
    if _types(operands) != _types(body.inputs):
        raise IRError(f"the operands of a {node.name} do not match its body")


def _extents(values: Sequence[Value], arrays: Sequence[Array]) -> dict[Size, int]:
    """The value of each size that is an extent by itself."""
    return {
        extent: length
        for value, array in zip(values, arrays, strict=True)
        for extent, length in zip(value.shape, np.shape(array), strict=True)
        if isinstance(extent, Size)
    }
