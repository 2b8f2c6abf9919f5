"""The primitive nodes. Every other op decomposes into these."""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir._failure import Failure, check_error, index_error, index_failure
from treadle.ir._fields import UNHASHED
from treadle.ir._graphs._graph import Graph, Node, Value
from treadle.ir._graphs._reducer import Reducer, State
from treadle.ir._indices._addressing import (
    Mask,
    Shape,
    axes_of,
    evaluate_index,
    evaluate_mask,
    flatten,
    format_shape,
    plain_mask,
    reindex,
    simplify_mask,
)
from treadle.ir._indices._index import (
    Binary,
    Index,
    Size,
    Symbolic,
    Var,
    product,
    sizes_in,
    subexpressions,
    substitute,
    variables,
)
from treadle.ir._indices._overflow import index_bound, require_64_bits
from treadle.ir._scalar import Op
from treadle.ir._types import Array, DType, TensorType

Sizes = Mapping[Size, int]
Types = tuple[TensorType, ...]


@attrs.frozen
class Input(Node):
    """An argument. A `fixed` one is a weight: it is the same in every call."""

    name: ClassVar[str] = "input"

    type: TensorType
    fixed: bool = False
    label: str = attrs.field(default="", metadata=UNHASHED)

    def infer(self) -> Types:
        return (self.type,)


@attrs.frozen
class Constant(Node):
    """A small array, held as its bytes so that equality goes by bit pattern."""

    name: ClassVar[str] = "constant"

    type: TensorType
    data: bytes

    def infer(self) -> Types:
        if self.type.size * self.type.dtype.itemsize != len(self.data):
            raise IRError(f"{len(self.data)} bytes cannot be a constant of type {self.type}")
        return (self.type,)

    @staticmethod
    def behind(value: Value) -> "Constant | None":
        """The constant that gives a value all its elements, through any views that have no mask."""
        while isinstance(value.node, View) and not value.node.mask:
            value = value.node.source
        return value.node if isinstance(value.node, Constant) else None

    @property
    def array(self) -> Array:
        shape = [evaluate_index(extent, {}) for extent in self.type.shape]
        return np.frombuffer(self.data, self.type.dtype.numpy).reshape(shape)

    def evaluate(self, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        return [self.array]


def check_axes(node: Node, axes: tuple[Var, ...], indices: Sequence[Index]) -> Shape:
    shape = tuple(axis.extent for axis in axes)
    if axes != axes_of(shape) or any(variables(index).difference(axes) for index in indices):
        raise IRError(f"the indices of {node.name} may use only axes_of(its shape)")
    return shape


def index_grid(
    axes: Sequence[Var], indices: Sequence[Index], sizes: Sizes
) -> tuple[tuple[int, ...], dict[Any, Any]]:
    """The shape, and the values with which NumPy can evaluate the indices in int64."""
    require_64_bits(index_bound(indices), sizes)
    shape = tuple(evaluate_index(axis.extent, sizes) for axis in axes)
    return shape, {**sizes, **dict(zip(axes, np.indices(shape, sparse=True), strict=True))}


@attrs.frozen
class Iota(Node):
    """An int64 array whose elements are an index expression of their own position."""

    name: ClassVar[str] = "iota"

    axes: tuple[Var, ...]
    index: Index

    def infer(self) -> Types:
        return (TensorType(DType.INT64, check_axes(self, self.axes, [self.index])),)

    def evaluate(self, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        shape, grid = index_grid(self.axes, [self.index], sizes)
        return [np.broadcast_to(np.asarray(evaluate_index(self.index, grid), np.int64), shape)]


@attrs.frozen
class View(Node):
    """`out[axes] = source[indices]` where `mask` holds, and zero elsewhere.

    Reshapes, transposes, slices, broadcasts and padding are all views.
    """

    name: ClassVar[str] = "view"

    source: Value
    axes: tuple[Var, ...]
    indices: tuple[Index, ...]
    mask: Mask = attrs.field(default=(), converter=plain_mask)

    def infer(self) -> Types:
        if len(self.indices) != len(self.source.shape):
            raise IRError(f"a view of {self.source.type} has {len(self.indices)} indices")
        shape = check_axes(self, self.axes, self.indices + self.mask)
        return (TensorType(self.source.dtype, shape),)

    def locate(self, indices: Sequence[Index]) -> tuple[tuple[Index, ...], Mask]:
        """Where an element of the view lies in the source, and the mask on it."""
        values = dict(zip(self.axes, indices, strict=True))
        divides = any(isinstance(p, Binary) for i in self.indices for p in subexpressions(i))
        if divides and self.is_reshape:  # through the offset, so that it undoes an earlier one
            return reindex(indices, self.types[0].shape, self.source.shape), ()
        located = tuple(substitute(index, values) for index in self.indices)
        return located, simplify_mask(self.mask, values)

    @property
    def broadcast_axes(self) -> tuple[Var, ...]:
        """The axes along which the view repeats its source. Those of extent 1 are left out."""
        used = {var for index in self.indices for var in variables(index)}
        return tuple(axis for axis in self.axes if axis.extent != 1 and axis not in used)

    @property
    def is_reshape(self) -> bool:
        """Whether the view has the same elements as its source, in the same order."""
        return (
            not self.mask
            and self.types[0].size == self.source.type.size
            and flatten(self.indices, self.source.shape) == flatten(self.axes, self.types[0].shape)
        )

    def evaluate(self, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        shape, grid = index_grid(self.axes, self.indices + self.mask, sizes)
        (source,) = operands
        if not source.size or 0 in shape:
            return [np.zeros(shape, source.dtype)]
        where = evaluate_mask(self.mask, grid)
        picked = source[tuple(evaluate_index(index, grid) * where for index in self.indices)]
        return [np.broadcast_to(np.where(where, picked, source.dtype.type(0)), shape)]


def _common_shape(node: Node) -> Shape:
    shapes = list(dict.fromkeys(value.shape for value in node.inputs))
    if len(shapes) != 1:
        listed = " and ".join(map(format_shape, shapes))
        raise IRError(f"the operands of {node.name} must have one shape, not {listed}")
    return shapes[0]


@attrs.frozen
class Map(Node):
    """An operation on each element of operands of one shape. Only casts have a `target`."""

    name: ClassVar[str] = "map"

    op: Op
    operands: tuple[Value, ...]
    target: DType | None = None

    def infer(self) -> Types:
        dtype = self.op._result([value.dtype for value in self.operands], self.target)
        return (TensorType(dtype, _common_shape(self)),)

    def evaluate(self, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        return [self.op.evaluate(operands, self.types[0].dtype)]


@attrs.frozen
class Reduce(Node):
    """A reduction over `axes`, which the outputs lack. All outputs share one loop domain."""

    name: ClassVar[str] = "reduce"

    reducer: Reducer
    operands: tuple[Value, ...]
    axes: tuple[int, ...]

    def infer(self) -> Types:
        shape = _common_shape(self)
        if list(self.axes) != [axis for axis in range(len(shape)) if axis in self.axes]:
            raise IRError(f"cannot reduce axes {self.axes} of {format_shape(shape)}")
        kept = tuple(extent for axis, extent in enumerate(shape) if axis not in self.axes)
        return tuple(TensorType(part.dtype, kept) for part in self.reducer.finish(self.identity))

    @property
    def identity(self) -> State:
        return self.reducer.identity([value.dtype for value in self.operands])

    @property
    def length(self) -> Index:
        """How many elements go into one result."""
        return product(self.operands[0].shape[axis] for axis in self.axes)

    def evaluate(self, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        shape = operands[0].shape
        kept = [axis for axis in range(len(shape)) if axis not in self.axes]
        rows = [*(shape[axis] for axis in kept), math.prod(shape[axis] for axis in self.axes)]
        with np.errstate(all="ignore"):
            moved = [array.transpose(*kept, *self.axes).reshape(rows) for array in operands]
            results = zip(self.reducer.evaluate(moved), self.types, strict=True)
            return [np.asarray(result).astype(type_.dtype.numpy) for result, type_ in results]


@attrs.frozen
class Gather(Node):
    """`numpy.take(table, indices, axis)`. An index out of range fails the call."""

    name: ClassVar[str] = "gather"
    _is_located: ClassVar[bool] = True

    table: Value
    indices: Value
    axis: int
    place: str = attrs.field(default="", kw_only=True)
    """The start of its error's message. `located` fills it in."""

    @property
    def failure(self) -> Failure | None:
        """What a kernel's `CheckIndex` needs in order to name the place."""
        return index_failure(self.place, self.table.shape[self.axis])

    def infer(self) -> Types:
        shape = self.table.shape
        if self.indices.dtype.kind not in "iu" or not 0 <= self.axis < len(shape):
            raise IRError(
                f"cannot index axis {self.axis} of {self.table.type} by {self.indices.type}"
            )
        refuse_empty_axis(shape[self.axis], self.indices.type.size)
        result = shape[: self.axis] + self.indices.shape + shape[self.axis + 1 :]
        return (TensorType(self.table.dtype, result),)

    def evaluate(self, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        table, indices = operands
        require_in_range(indices, table.shape[self.axis], self.failure)
        return [np.asarray(np.take(table, indices.astype(np.int64), self.axis))]


def require_in_range(indices: Array, extent: int, failure: Failure | None) -> None:
    if indices.size and not -extent <= int(indices.min()) <= int(indices.max()) < extent:
        raise check_error(failure) if failure else index_error(extent)


def refuse_empty_axis(extent: Index, count: Index) -> None:
    """No index fits an empty axis. If the result is empty too, no kernel would run to say so."""
    if extent == 0 and isinstance(count, int) and count:
        raise index_error(0)


@attrs.frozen
class Opaque(Node):
    """An op that schedule steps cannot see into. A scheduler must take it whole."""


@attrs.frozen
class Scan(Opaque):
    """The reduction of every prefix along `axis`, each with its last element."""

    name: ClassVar[str] = "scan"

    reducer: Reducer
    operands: tuple[Value, ...]
    axis: int

    def infer(self) -> Types:
        shape = _common_shape(self)
        if not 0 <= self.axis < len(shape):
            raise IRError(f"cannot scan axis {self.axis} of {format_shape(shape)}")
        return tuple(TensorType(part.dtype, shape) for part in self.reducer.finish(self.identity))

    @property
    def identity(self) -> State:
        return self.reducer.identity([value.dtype for value in self.operands])

    def evaluate(self, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        results = self.reducer._prefixes([np.moveaxis(a, self.axis, -1) for a in operands])
        return [np.moveaxis(result, -1, self.axis) for result in results]


@attrs.frozen
class Composite(Opaque):
    """An op that is defined by other ops. It stays whole only if a scheduler accepts it."""

    _moves_slices: ClassVar[bool] = False
    """Whether it only moves elements of its first input, which may as well have one more axis."""

    def decompose(self) -> Sequence[Value]:
        """The outputs, computed from `self.inputs` by simpler ops."""
        raise NotImplementedError

    def infer(self) -> Types:
        return tuple(value.type for value in self.decompose())

    def evaluate(self, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        return Graph(self.inputs, tuple(self.decompose())).evaluate(operands, sizes)


@attrs.frozen
class Fused(Composite):
    """A fusion group: a subgraph that one scheduler turns into kernels."""

    name: ClassVar[str] = "fused"

    body: Graph
    operands: tuple[Value, ...]

    def infer(self) -> Types:
        if [value.type for value in self.operands] != [value.type for value in self.body.inputs]:
            raise IRError("the operands of a fusion group do not match its body")
        return tuple(value.type for value in self.body.outputs)

    def decompose(self) -> Sequence[Value]:
        return self.body.rewrite(lambda _: None, self.operands).outputs

    @classmethod
    def cut(cls, subgraph: Graph, fixed: frozenset[Value]) -> "Fused":
        """The group for a subgraph. `fixed` holds the values that are the same in every call."""
        inputs = [Input(value.type, value in fixed).output() for value in subgraph.inputs]
        return cls(subgraph.rewrite(lambda _: None, inputs), subgraph.inputs)


def fixed_values(graph: Graph) -> frozenset[Value]:
    """The values that depend on no argument and on no size.

    A host call counts only if it depends on a weight, so that no pass takes it for a constant.
    """
    fixed = {v for v in graph.inputs if isinstance(v.node, Input) and v.node.fixed}
    for node in graph.nodes:
        if node._is_control or not fixed.issuperset(node.inputs) or sizes_of(node):
            continue
        if node._is_foldable or any(isinstance(n, Input) for n in Graph((), node.inputs).nodes):
            fixed.update(node.outputs)
    return frozenset(fixed)


def sizes_of(node: Node) -> frozenset[Size]:
    """The sizes in a node's types, in its operands' types and in its attributes."""
    types = (*node.types, *(value.type for value in node.inputs))
    found: set[Size] = set()
    pending: list[object] = [e for type_ in types for e in type_.shape if type(e) is not int]
    if type(node) is View:  # every load looks at every node, so the commonest two are spelled out
        pending += node.indices + node.mask
    elif type(node) is not Map:
        pending += node.attributes.values()
    while pending:
        match part := pending.pop():
            case int() | enum.Enum():
                pass
            case TensorType():
                pending += part.shape
            case tuple():
                pending += part
            case Var():
                pending.append(part.extent)
            case Symbolic():
                found |= sizes_in(part)
            case Graph():
                found.update(*map(sizes_of, part.nodes))
            case _ if attrs.has(type(part)):
                pending += attrs.astuple(part, recurse=False)  # type: ignore[arg-type]
    return frozenset(found)
