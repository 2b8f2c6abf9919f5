"""Turn the messages of ONNX's graphs and functions into bodies, and check their names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from treadle import ModelError, UnsupportedError
from treadle.ir import Array
from treadle.plugins.onnx._body import Body, Reference, Step, constant_array

if TYPE_CHECKING:
    import onnx

# The field of an AttributeProto for each of its types.
_SINGLE = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 11: "sparse_tensor", 13: "tp"}
_LISTS = {6: "floats", 7: "ints", 8: "strings", 9: "tensors", 10: "graphs"}
_LISTS |= {12: "sparse_tensors", 14: "type_protos"}


def qualified(domain: str, name: str) -> str:
    return name if domain in ("", "ai.onnx") else f"{domain}.{name}"


def read_opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in entries}


@attrs.frozen
class Decoder:
    """`array` reads a tensor, and `keep` hears of each array that a body holds, with its name."""

    opsets: Mapping[str, int]
    array: Callable[[onnx.TensorProto], Array]
    keep: Callable[[str, Array], None] = lambda name, array: None

    def graph(self, graph: onnx.GraphProto, outer: Iterable[str] = ()) -> Body:
        for sparse in graph.sparse_initializer:
            raise UnsupportedError(
                f"{sparse.values.name!r} is a sparse tensor, which is not supported"
            )
        return self._body(
            tuple(info.name for info in graph.input),
            tuple(info.name for info in graph.output),
            {tensor.name: self.array(tensor) for tensor in graph.initializer},
            graph.node,
            outer,
        )

    def function(self, function: onnx.FunctionProto) -> Body:
        inner = attrs.evolve(self, opsets={**self.opsets, **read_opsets(function.opset_import)})
        body = inner._body(tuple(function.input), tuple(function.output), {}, function.node, ())
        defaults = {a.name: inner.attribute(a) for a in function.attribute_proto}
        return attrs.evolve(body, defaults=defaults)

    def attribute(self, attribute: onnx.AttributeProto, visible: Iterable[str] = ()) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        if (kind := attribute.type) in _LISTS:
            return list(getattr(attribute, _LISTS[kind]))
        if kind not in _SINGLE:
            raise ModelError(f"the attribute {attribute.name!r} has no type")
        match _SINGLE[kind]:
            case "s":
                return attribute.s.decode(errors="replace")
            case "t":
                return self.array(attribute.t)
            case "g":
                return self.graph(attribute.g, visible)
        return getattr(attribute, _SINGLE[kind])

    def _body(
        self,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        arrays: dict[str, Array],
        nodes: Iterable[onnx.NodeProto],
        outer: Iterable[str],
    ) -> Body:
        own, steps = {*arrays, *inputs}, []
        visible = {"", *outer, *own}
        for node in nodes:
            reads, makes = tuple(node.input), tuple(node.output)
            if not visible.issuperset(reads):
                raise ModelError(
                    f"{node.op_type} node {node.name!r} reads {min({*reads} - visible)!r},"
                    " which nothing before it makes"
                )
            for name in own.intersection(filter(None, makes)):
                raise ModelError(f"the value {name!r} is made twice")
            attributes = {a.name: self.attribute(a, visible) for a in node.attribute}
            own.update(makes)
            visible.update(makes)
            op = qualified(node.domain, node.op_type)
            if op == "Constant" and not any(isinstance(a, Reference) for a in attributes.values()):
                arrays[makes[0]] = constant_array(node.name, attributes)
            else:  # an op from a domain that is not imported is refused by name later
                opset = self.opsets.get("" if op == node.op_type else node.domain, 0)
                steps.append(Step(op, node.overload, node.name, reads, makes, attributes, opset))
        for name in set(outputs) - visible:
            raise ModelError(f"nothing makes the output {name!r}")
        for name, array in arrays.items():
            self.keep(name, array)
        return Body(inputs, outputs, arrays, tuple(steps))
