"""Replace each complex value by real ones, so that no pass, scheduler or backend meets one.

Inside a program a complex array is two *planes*: an array of real parts and one of imaginary parts.
At inputs, outputs and host calls it is *interleaved*, as NumPy stores it: one real array with a
last axis of extent 2. An interleaved array stays so through views, updates, selections and stages,
so that a write to part of an argument costs only that part.
"""

import collections
from collections.abc import Container, Iterable, Sequence
from typing import ClassVar, NamedTuple

import attrs
import numpy as np

from treadle._errors import UnsupportedError
from treadle.ir._graphs._check import Check
from treadle.ir._graphs._complex import Complex, Interleave, Parts
from treadle.ir._graphs._control import Control, Stage, nested_nodes
from treadle.ir._graphs._graph import Graph, Node, Value
from treadle.ir._graphs._host_call import HostCall
from treadle.ir._graphs._primitives import Composite, Constant, Gather, Input, View
from treadle.ir._graphs._scatter import Scatter
from treadle.ir._graphs._staging import used_sizes
from treadle.ir._graphs._update import Update
from treadle.ir._indices._addressing import axes_of, flatten, stride
from treadle.ir._indices._index import Size, sizes_in, substitute
from treadle.ir._types import Array, TensorType

_PARTS = {np.dtype(f"{order}c{2 * n}"): np.dtype(f"{order}f{n}") for order in "<>" for n in (4, 8)}
_WHOLES = {part: whole for whole, part in _PARTS.items()}


def without_complex(graph: Graph) -> Graph:
    """A staged graph with real values only, as passes need it. `treadle.compile` does this itself.

    Each complex input and output becomes its parts, along a new last axis of extent 2.
    """
    if not _holds_complex(graph):
        return graph
    lowering = _Lowering(graph.sizes)
    inputs = []
    for value in graph.inputs:
        inputs.append(_input_like(value, _interleaved_type(value.type)))
        lowering.set_interleaved(value, inputs[-1])
    lowering.run(graph, {*graph.outputs})
    return Graph(tuple(inputs), tuple(map(lowering.interleaved, graph.outputs)), graph.sizes)


def as_parts(array: Array) -> Array:
    """A view of a complex array of any layout, with its parts along a new last axis."""
    return np.asarray(array)[..., np.newaxis].view(_PARTS[array.dtype])


def as_complex(parts: Array) -> Array:
    """The inverse of `as_parts`. The last axis must be contiguous."""
    return parts.view(_WHOLES[parts.dtype])[..., 0]


@attrs.frozen
class InterleavedCall(HostCall):
    """The host call that is the one node of `call`, with its complex arrays interleaved."""

    name: ClassVar[str] = "interleaved-call"

    call: Graph
    operands: tuple[Value, ...]

    @property
    def _inner(self) -> HostCall:
        (node,) = self.call.nodes
        assert isinstance(node, HostCall)
        return node

    def infer(self) -> tuple[TensorType, ...]:
        return tuple(map(_interleaved_type, self._inner.types))

    def compute_into(self, results: Sequence[Array], operands: Sequence[Array]) -> None:
        def viewed(arrays: Sequence[Array], values: Sequence[Value]) -> list[Array]:
            pairs = zip(arrays, values, strict=True)
            return [as_complex(array) if _is_complex(value) else array for array, value in pairs]

        inner = self._inner
        inner.compute_into(viewed(results, inner.outputs), viewed(operands, inner.inputs))

    @property
    def title(self) -> str:
        return self._inner.title

    def _code(self) -> object:
        return self._inner._code()


class _Lowered(NamedTuple):
    planes: tuple[Value, ...]
    """Two for a complex value, and one for any other."""
    interleaved: Value | None = None


class _Lowering:
    """The new values of one graph or body, which knows `sizes`."""

    def __init__(self, sizes: Iterable[Size]) -> None:
        self._sizes = frozenset(sizes)
        self._new: dict[Value, _Lowered] = {}

    def set_planes(self, old: Value, planes: Sequence[Value]) -> None:
        self._new[old] = _Lowered(tuple(planes))

    def set_interleaved(self, old: Value, new: Value) -> None:
        if not _is_complex(old):
            self.set_planes(old, [new])
            return
        axes = axes_of(old.shape)
        at = [substitute(axis, {}) for axis in axes]
        self._new[old] = _Lowered(tuple(View(new, axes, (*at, k)).output() for k in (0, 1)), new)

    def planes(self, values: Iterable[Value]) -> list[Value]:
        return [plane for value in values for plane in self._new[value].planes]

    def _is_interleaved(self, old: Value) -> bool:
        return self._new[old].interleaved is not None

    def interleaved(self, old: Value) -> Value:
        planes, known = self._new[old]
        if not _is_complex(old):
            return planes[0]
        if (known := known or _already_interleaved(*planes)) is not None:
            return known
        if all(sizes_in(extent) <= self._sizes for extent in old.shape):
            return Interleave(*planes).output()
        # A loop or a branch has bound one of its extents, which only a stage may use.
        inputs = tuple(Input(plane.type).output() for plane in planes)
        body = Graph(inputs, Interleave(*inputs).outputs)
        return Stage(attrs.evolve(body, sizes=used_sizes(body)), planes).output()

    def run(self, graph: Graph, wanted_interleaved: set[Value]) -> None:
        """Lower the nodes of a graph whose inputs have their new values."""
        unread = wanted_interleaved.difference(v for node in graph.nodes for v in node.inputs)
        for node in graph.nodes:
            if isinstance(node, Control) and node.bodies:
                self._region(node, unread if isinstance(node, Stage) else ())
            elif _has_complex_port(node) or (isinstance(node, Composite) and _fuses_complex(node)):
                self._complex_node(node)
            elif isinstance(node, Interleave) and (
                stored := _already_interleaved(*self.planes(node.inputs))
            ):
                self.set_planes(node.output(), [stored])
            else:
                new = node.with_inputs(self.planes(node.inputs))
                for old, value in zip(node.outputs, new.outputs, strict=True):
                    self.set_planes(old, [value])

    def _complex_node(self, node: Node) -> None:
        result = node.output()
        match node:
            case Complex():
                self.set_planes(result, self.planes(node.inputs))
            case Parts():
                for old, plane in zip(node.outputs, self.planes(node.inputs), strict=True):
                    self.set_planes(old, [plane])
            case Constant():
                plane_type = _plane_types(node.type)[0]
                parts = node.array.real, node.array.imag
                self.set_planes(result, [Constant(plane_type, p.tobytes()).output() for p in parts])
            case View() if (source := self._new[node.source].interleaved) is not None:
                axes = axes_of((*result.shape, 2))
                indices = (*node.indices, substitute(axes[-1], {}))
                self.set_interleaved(result, View(source, axes, indices, node.mask).output())
            case Update() if (base := self._new[node.base].interleaved) is not None:
                axes = axes_of((*node.value.shape, 2))
                indices = (*node.indices, substitute(axes[-1], {}))
                update = Update(base, self.interleaved(node.value), axes, indices)
                self.set_interleaved(result, update.output())
            case Scatter() if (base := self._new[node.base].interleaved) is not None:
                operands = base, *self.planes([node.indices]), self.interleaved(node.updates)
                self.set_interleaved(result, node.with_inputs(operands).output())
            case View() | Update() | Scatter() | Gather() | Check():
                choices = [self._new[value].planes for value in node.inputs]
                real = node.with_inputs([planes[0] for planes in choices])
                imag = node.with_inputs([planes[-1] for planes in choices])
                self.set_planes(result, [real.output(), imag.output()])
            case HostCall():
                inputs = tuple(Input(value.type).output() for value in node.inputs)
                call = Graph(inputs, node.with_inputs(inputs).outputs)
                outputs = InterleavedCall(call, tuple(map(self.interleaved, node.inputs))).outputs
                for old, new in zip(node.outputs, outputs, strict=True):
                    self.set_interleaved(old, new)
            case Composite() if node._moves_slices and self._is_interleaved(node.inputs[0]):
                moved = node.with_inputs([*map(self.interleaved, node.inputs)])
                self.set_interleaved(result, moved.output())
            case Composite():
                definition = Graph(node.inputs, tuple(node.decompose()))
                self.run(definition, set())
                for old, new in zip(node.outputs, definition.outputs, strict=True):
                    self._new[old] = self._new[new]
            case _:
                raise UnsupportedError(
                    f"{node.name} cannot take or give complex numbers. Give it their real and"
                    " imaginary parts."
                )

    def _region(self, node: Control, wanted_interleaved: Container[Value]) -> None:
        interleaves = [value in wanted_interleaved for value in node.outputs]
        stays = [isinstance(node, Stage) and self._is_interleaved(v) for v in node.arguments]
        operands: list[Value] = []
        for value, flag in zip(node.arguments, stays, strict=True):
            operands += [self.interleaved(value)] if flag else self.planes([value])
        fields = dict(zip(_body_fields(node), node.bodies, strict=True))
        changes: dict[str, object] = {
            name: _lowered_body(body, stays, interleaves) for name, body in fields.items()
        }
        changes["operands"] = tuple(operands)
        if len(node.arguments) < len(node.inputs):
            (changes["condition"],) = self.planes(node.inputs[:1])
        supply = collections.deque(attrs.evolve(node, **changes).outputs)
        for old, is_interleaved in zip(node.outputs, interleaves, strict=True):
            if is_interleaved:
                self.set_interleaved(old, supply.popleft())
            else:
                self.set_planes(old, [supply.popleft() for _ in _plane_types(old.type)])


def _already_interleaved(real: Value, imag: Value) -> Value | None:
    """A view of both planes, if they view adjacent pairs along the last axis of one array."""
    *axes, part = axes_of((*real.shape, 2))
    places = []
    for value in (real, imag):
        indices = tuple(substitute(axis, {}) for axis in axes)
        while isinstance(view := value.node, View) and not view.mask:
            value, indices = view.source, view.locate(indices)[0]
        places.append((value, indices))
    (source, first), (other, second) = places
    if source is not other or not axes or not first or first[:-1] != second[:-1]:
        return None
    step = stride(flatten(first, source.shape), axes[-1])
    if first[-1] + 1 != second[-1] or (step != 2 and real.shape[-1] != 1):
        return None
    return View(source, (*axes, part), (*first[:-1], first[-1] + part)).output()


def _body_fields(node: Control) -> list[str]:
    return [name for name, field in node.attributes.items() if isinstance(field, Graph)]


def _lowered_body(body: Graph, stays: Sequence[bool], interleaves: Sequence[bool]) -> Graph:
    """A body that takes and gives planes, except for the inputs and outputs that are flagged."""
    if not _holds_complex(body):
        return body
    lowering = _Lowering(body.sizes)
    inputs: list[Value] = []
    for value, flag in zip(body.inputs, stays, strict=True):
        if flag:
            inputs.append(_input_like(value, _interleaved_type(value.type)))
            lowering.set_interleaved(value, inputs[-1])
        else:
            lowering.set_planes(value, [_input_like(value, t) for t in _plane_types(value.type)])
            inputs += lowering.planes([value])
    flagged = list(zip(body.outputs, interleaves, strict=True))
    as_planes = {value for value, flag in flagged if not flag}
    lowering.run(body, set(body.outputs) - as_planes)
    outputs: list[Value] = []
    for value, flag in flagged:
        outputs += [lowering.interleaved(value)] if flag else lowering.planes([value])
    return Graph(tuple(inputs), tuple(outputs), body.sizes)


def _input_like(old: Value, type_: TensorType) -> Value:
    if not _is_complex(old):
        return old
    node = attrs.evolve(old.node, type=type_) if isinstance(old.node, Input) else Input(type_)
    return node.output()


def _is_complex(value: Value) -> bool:
    return value.dtype.kind == "c"


def _has_complex_port(node: Node) -> bool:
    return any(type_.dtype.kind == "c" for type_ in node.types) or any(
        map(_is_complex, node.inputs)
    )


def _fuses_complex(node: Composite) -> bool:
    return any(map(_has_complex_port, nested_nodes(Graph.of(node))))


def _holds_complex(graph: Graph) -> bool:
    return any(map(_is_complex, graph.inputs)) or any(
        type_.dtype.kind == "c" for node in nested_nodes(graph) for type_ in node.types
    )


def _plane_types(type_: TensorType) -> list[TensorType]:
    if type_.dtype.kind != "c":
        return [type_]
    return [TensorType(type_.dtype.real, type_.shape)] * 2


def _interleaved_type(type_: TensorType) -> TensorType:
    return TensorType(type_.dtype.real, (*type_.shape, 2)) if type_.dtype.kind == "c" else type_
