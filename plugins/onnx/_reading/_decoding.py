"""Turn the messages of ONNX's graphs and functions into bodies, and check their names."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from treadle import ModelError, UnsupportedError
from treadle.ir import Array
from treadle.plugins.onnx._reading._body import Body, Reference, Step, constant_array
from treadle.plugins.onnx._reading._messages import attribute_value, proto


def qualified(domain: str, name: str) -> str:
    return name if domain in ("", "ai.onnx") else f"{domain}.{name}"


def read_opsets(entries: Iterable[proto.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in entries}


@attrs.frozen
class Decoder:
    """`array` reads a tensor, and `keep` hears of each array that a body holds, with its name."""

    opsets: Mapping[str, int]
    array: Callable[[proto.TensorProto], Array]
    keep: Callable[[str, Array], None] = lambda name, array: None

    def graph(self, graph: proto.GraphProto, outer: Iterable[str] = ()) -> Body:
        for sparse in graph.sparse_initializer:
            raise UnsupportedError(
                f"{sparse.values.name!r} is a sparse tensor, which is not supported"
            )
        body = self._body(
            tuple(info.name for info in graph.input),
            tuple(info.name for info in graph.output),
            {tensor.name: self.array(tensor) for tensor in graph.initializer},
            graph.node,
            outer,
        )
        ranks = tuple(len(info.type.tensor_type.shape.dim) for info in graph.input)
        return attrs.evolve(body, ranks=ranks)

    def function(self, function: proto.FunctionProto) -> Body:
        inner = attrs.evolve(self, opsets={**self.opsets, **read_opsets(function.opset_import)})
        body = inner._body(tuple(function.input), tuple(function.output), {}, function.node, ())
        defaults = {a.name: inner.attribute(a) for a in function.attribute_proto}
        return attrs.evolve(body, defaults=defaults)

    def attribute(self, attribute: proto.AttributeProto, visible: Iterable[str] = ()) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        value = attribute_value(attribute)
        match attribute.type:
            case proto.AttributeProto.STRING:
                return value.decode(errors="replace")
            case proto.AttributeProto.TENSOR:
                return self.array(value)
            case proto.AttributeProto.GRAPH:
                return self.graph(value, visible)
        return value

    def _body(
        self,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        arrays: dict[str, Array],
        nodes: Iterable[proto.NodeProto],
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
