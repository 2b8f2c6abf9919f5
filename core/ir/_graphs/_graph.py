"""Graph IR: immutable nodes in SSA form. Nothing here recurses over the depth of a graph."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import attrs

from treadle._errors import IRError, UnsupportedError
from treadle.ir._fields import UNHASHED, hashed_fields
from treadle.ir._indices._addressing import Shape
from treadle.ir._indices._index import Size, next_serial
from treadle.ir._indices._places import place_for
from treadle.ir._types import Array, DType, TensorType

MAX_NODES = 1_000_000


@attrs.frozen(eq=False, repr=False)
class Value:
    """One output of a node. Get it from `Node.output`, and compare it with `is`."""

    node: Node
    index: int

    @property
    def type(self) -> TensorType:
        return self.node.types[self.index]

    @property
    def dtype(self) -> DType:
        return self.node.types[self.index].dtype

    @property
    def shape(self) -> Shape:
        return self.node.types[self.index].shape

    def __repr__(self) -> str:
        return f"<{self.node.name}: {self.type}>"


@attrs.frozen(eq=False)
class Node:
    """An operation on values. Subclass it with `attrs.frozen`.

    Fields that hold a value or a tuple of values are the operands; the rest are attributes.
    """

    name: ClassVar[str]
    # Whether its results on constants alone may become part of a compiled program.
    _is_foldable: ClassVar[bool] = True
    _is_control: ClassVar[bool] = False
    # Whether it has a field `place`, which only its error shows. Nodes merge whatever that says.
    _is_located: ClassVar[bool] = False

    types: tuple[TensorType, ...] = attrs.field(init=False, repr=False, metadata=UNHASHED)
    inputs: tuple[Value, ...] = attrs.field(init=False, repr=False, metadata=UNHASHED)
    # Values hold their node and the node holds them weakly, so a graph has no cycle.
    _values: dict[int, weakref.ref[Value]] = attrs.field(
        init=False, repr=False, factory=dict, metadata=UNHASHED
    )
    # It tells the nodes of a region's body from those that were made before it.
    _serial: int = attrs.field(init=False, repr=False, factory=next_serial, metadata=UNHASHED)

    def __init_subclass__(cls) -> None:
        # Nodes are compared by identity, whatever attrs generated for the subclass.
        cls.__eq__, cls.__ne__, cls.__hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[method-assign]

    def __attrs_post_init__(self) -> None:
        inputs: tuple[Value, ...] = ()
        for name in _field_names(type(self)):
            inputs += _operands(getattr(self, name))
        object.__setattr__(self, "inputs", inputs)
        if isinstance(types := self.infer(), TensorType):
            raise IRError(f"{type(self).__name__}.infer must return a tuple, as in (result_type,)")
        object.__setattr__(self, "types", types)
        if self._is_located and not getattr(self, "place", ""):
            typed = (*types, *(value.type for value in inputs))
            object.__setattr__(self, "place", place_for(e for one in typed for e in one.shape))

    def infer(self) -> tuple[TensorType, ...]:
        """The types of the outputs. Raises `IRError` if the operands do not fit."""
        raise NotImplementedError

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        """The outputs according to NumPy."""
        raise NotImplementedError

    def output(self, index: int = 0) -> Value:
        """An output: the same object on every call."""
        value = self._values[index]() if index in self._values else None
        if value is None:
            if not 0 <= index < len(self.types):
                raise IRError(f"{self.name} has no output {index}")
            value = Value(self, index)
            self._values[index] = weakref.ref(value)
        return value

    @property
    def outputs(self) -> tuple[Value, ...]:
        if len(self.types) == 1:
            return (self.output(),)
        return tuple(map(self.output, range(len(self.types))))

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields that are neither operands nor labels."""
        fields = {name: getattr(self, name) for name in _field_names(type(self))}
        if self._is_located:
            del fields["place"]
        return {name: field for name, field in fields.items() if not _operands(field)}

    def with_inputs(self, inputs: Sequence[Value]) -> Self:
        """This operation on other operands."""
        if tuple(inputs) == self.inputs:
            return self
        supply = iter(inputs)
        changes: dict[str, Any] = {}
        for name in _field_names(type(self)):
            field = getattr(self, name)
            if taken := tuple(next(supply) for _ in _operands(field)):
                changes[name] = taken[0] if isinstance(field, Value) else taken
        return self._with_operands(changes, tuple(inputs))

    def _with_operands(self, fields: dict[str, Any], inputs: tuple[Value, ...]) -> Self:
        """A node with these operand fields replaced. `inputs` lists the values in them."""
        return attrs.evolve(self, **fields)


_field_names: Callable[[type], tuple[str, ...]] = functools.lru_cache(maxsize=1024)(hashed_fields)


def _operands(field: object) -> tuple[Value, ...]:
    if isinstance(field, tuple) and field and isinstance(field[0], Value):
        return field
    return (field,) if isinstance(field, Value) else ()


def not_staged(size: Size) -> IRError:
    return IRError(
        f"the graph uses the run-time size {size.label!r} outside a stage that knows it. Pass a"
        " graph that ops have built through treadle.ir.staged first, as treadle.compile does."
    )


Replacement: TypeAlias = Value | Sequence[Value] | None


@attrs.frozen(eq=False)
class Graph:
    """What computes `outputs` from `inputs`. Any values may be the inputs: that cuts a subgraph.

    A graph is only what its outputs reach, so it never holds dead code.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    sizes: tuple[Size, ...] = ()

    @classmethod
    def of(cls, node: Node) -> Graph:
        """The subgraph that holds just this node."""
        return cls(tuple(dict.fromkeys(node.inputs)), node.outputs)

    @functools.cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes after the inputs, producers before consumers."""
        cut = set(self.inputs)
        order: dict[Node, None] = {}
        stack = [(value.node, False) for value in reversed(self.outputs) if value not in cut]
        while stack:
            node, ready = stack.pop()
            if ready:
                order[node] = None
            elif node not in order:
                stack.append((node, True))
                stack += [(v.node, False) for v in reversed(node.inputs) if v not in cut]
        if len(order) > MAX_NODES:
            raise UnsupportedError(
                f"the graph has {len(order)} nodes, which is above the limit of {MAX_NODES}."
                " Compile a part, such as the body of a loop, and call it several times."
            )
        return tuple(order)

    def rewrite(
        self, rule: Callable[[Node], Replacement], inputs: Sequence[Value] | None = None
    ) -> Graph:
        """A graph in which each node is replaced by what `rule` returns; None keeps it.

        The rule sees a node whose operands are already rewritten. `inputs` replace the graph's.
        """
        new = dict(zip(self.inputs, self.inputs if inputs is None else inputs, strict=True))
        for old in self.nodes:
            node = old.with_inputs([new[value] for value in old.inputs])
            result = rule(node)
            if result is None and node is old:
                for value in old.outputs:
                    new.setdefault(value, value)
                continue
            if isinstance(result, Node):
                raise IRError(f"{old.name} was replaced by a node; give its output() instead")
            values = node.outputs if result is None else _operands(result) or tuple(result)  # type: ignore[arg-type]
            if tuple(value.type for value in values) != old.types:
                before = ", ".join(map(str, old.types))
                after = ", ".join(str(value.type) for value in values)
                raise IRError(f"{old.name} of type {before} was replaced by type {after}")
            for before_value, value in zip(old.outputs, values, strict=True):
                new.setdefault(before_value, value)
        outputs = tuple(new[value] for value in self.outputs)
        return Graph(tuple(new[value] for value in self.inputs), outputs, self.sizes)

    def evaluate(self, inputs: Sequence[Array], sizes: Mapping[Size, int]) -> list[Array]:
        """The outputs according to NumPy."""
        try:
            return self._walk(inputs, lambda node, operands: node.evaluate(operands, sizes))
        except KeyError as error:
            if error.args and isinstance(size := error.args[0], Size) and size._origin:
                raise not_staged(size) from None
            raise

    def _walk(
        self, inputs: Sequence[Array], step: Callable[[Node, list[Array]], Sequence[Array]]
    ) -> list[Array]:
        arrays = dict(zip(self.inputs, inputs, strict=True))
        last_use: dict[Value, Node | None] = {v: node for node in self.nodes for v in node.inputs}
        last_use.update(dict.fromkeys(self.outputs))
        for node in self.nodes:
            results = step(node, [arrays[value] for value in node.inputs])
            arrays.update(zip(node.outputs, results, strict=True))
            for value in node.inputs:
                if last_use[value] is node:
                    arrays.pop(value, None)
        return [arrays[value] for value in self.outputs]
