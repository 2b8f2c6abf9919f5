"""The functions by which the ONNX standard defines some of its ops."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle import UnsupportedError
from treadle.ir import Value
from treadle.plugins.onnx._reading._body import Body, Step
from treadle.plugins.onnx._reading._decoding import Decoder
from treadle.plugins.onnx._reading._messages import proto, to_array


@functools.cache
def _schema(op: str, opset: int) -> Any:
    import onnx

    domain, _, name = op.rpartition(".")
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


def is_unchanged(op: str, old: int, new: int) -> bool:
    """Whether an op of ONNX's own domain means the same in two opsets."""
    before, after = _schema(op, old), _schema(op, new)
    return bool(before and after and before.since_version == after.since_version)


def needs_types(step: Step) -> bool:
    """Whether the op has a definition that depends on its attributes and its inputs' types."""
    schema = _schema(step.op, step.opset)
    return bool(schema and schema.context_dependent_function_opset_versions)


def _version(versions: Sequence[int], opset: int) -> int:
    """All of a schema's bodies mean the same, and each names the opset that it is written in."""
    return max((v for v in versions if v <= opset), default=min(versions))


def _decoded(schema: Any, version: int, serialised: bytes) -> Body:
    decoder = Decoder({schema.domain: version}, to_array)
    defaults = {
        name: decoder.attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    body = decoder.function(proto.FunctionProto.FromString(serialised))
    return attrs.evolve(body, defaults=defaults)


@functools.cache
def fixed_definition(op: str, opset: int) -> Body | None:
    """The body of an op that has the same one for every node."""
    schema = _schema(op, opset)
    if not (schema and schema.function_opset_versions):
        return None
    version = _version(schema.function_opset_versions, opset)
    return _decoded(schema, version, schema.get_function_with_opset_version(version))


def definition(step: Step, attributes: Mapping[str, Any], operands: Sequence[Value | None]) -> Body:
    """The body for one node."""
    from onnx import helper, numpy_helper

    schema = _schema(step.op, step.opset)
    for name in attributes.keys() - schema.attributes.keys():
        raise UnsupportedError(f"the attribute {name!r} is not supported")
    if not needs_types(step) and (body := fixed_definition(step.op, step.opset)):
        return body
    inputs = [f"x{k}" if operand else "" for k, operand in enumerate(operands)]
    node = helper.make_node(schema.name, inputs, step.outputs, domain=schema.domain)
    for name, value in attributes.items():
        content = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind = int(schema.attributes[name].type)
        node.attribute.append(helper.make_attribute(name, content, attr_type=kind))
    version = _version(schema.context_dependent_function_opset_versions, step.opset)
    serialised = schema.get_context_dependent_function_with_opset_version(
        version, node.SerializeToString(), [_type(v).SerializeToString() for v in operands]
    )
    if not serialised:
        raise UnsupportedError("ONNX gives no definition for these attributes and types")
    return _decoded(schema, version, serialised)


def _type(value: Value | None) -> proto.TypeProto:
    from onnx import helper

    if value is None:
        return proto.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype.numpy), shape)
