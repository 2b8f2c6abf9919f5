"""Read an ONNX protobuf into plain data, and refuse at once what cannot be compiled."""

import collections
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from treadle import ModelError, TreadleError, UnsupportedError
from treadle.ir import Array
from treadle.pipeline import TensorInfo
from treadle.plugins.onnx._model import OnnxModel, Step

_OLDEST_OPSET = 9
_UNNAMED = ("", "?", "-1", "None")  # what exporters call any open axis: two need not be equal
_LFS_POINTER = b"version https://git-lfs"
_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def read_model(
    source: Path | onnx.ModelProto, converters: Mapping[str, Callable[..., Any]]
) -> OnnxModel:
    origin = str(source) if isinstance(source, Path) else "the model"
    try:
        return _read(_parse(source) if isinstance(source, Path) else source, converters)
    except ModelError as error:
        raise ModelError(f"{origin} is damaged or is not an ONNX model: {error}") from None
    except TreadleError:
        raise
    except OSError as error:
        raise ModelError(
            f"cannot read {error.filename or origin}: {error.strerror or error}"
        ) from None
    except Exception as error:  # protobuf, onnx and NumPy each have their own for bad bytes
        raise ModelError(f"{origin} is damaged or is not an ONNX model: {error}") from None


def _parse(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError("it is a Git LFS pointer. Fetch the model with 'git lfs pull'.")
    return onnx.load(path, "protobuf")


def _read(model: onnx.ModelProto, converters: Mapping[str, Callable[..., Any]]) -> OnnxModel:
    graph = model.graph
    if not graph.output:
        raise ModelError("it has no graph with outputs")
    opsets = {
        entry.domain.replace("ai.onnx", "", entry.domain == "ai.onnx"): entry.version
        for entry in model.opset_import
    }
    newest = onnx.defs.onnx_opset_version()
    if not opsets:
        raise ModelError("it names no opset")
    if not _OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise UnsupportedError(
            f"the model has opset {opsets['']}; Treadle reads {_OLDEST_OPSET} to {newest}."
            " onnx.version_converter can change it."
        )
    _require_ops(graph, converters)
    for sparse in graph.sparse_initializer:
        raise UnsupportedError(f"{sparse.values.name!r} is a sparse tensor, which is not supported")
    arrays = {tensor.name: _array(tensor) for tensor in graph.initializer}
    inputs = tuple(_describe(info) for info in graph.input if info.name not in arrays)
    defined, steps = {"", *arrays, *(info.name for info in inputs)}, []
    for node in graph.node:
        for name in set(node.input) - defined:
            raise ModelError(
                f"{node.op_type} node {node.name!r} reads {name!r}, which nothing before it makes"
            )
        for name in defined.intersection(filter(None, node.output)):
            raise ModelError(f"the value {name!r} is made twice")
        defined.update(node.output)
        attributes = {a.name: _attribute(a) for a in node.attribute}
        if (op := _op_name(node)) == "Constant":
            ((kind, content),) = attributes.items()
            if kind != "value" and kind not in _CONSTANT_TYPES:
                raise UnsupportedError(
                    f"Constant node {node.name!r} has a {kind}, which is not supported"
                )
            arrays[node.output[0]] = np.asarray(content, _CONSTANT_TYPES.get(kind))
        else:
            opset = opsets["" if op == node.op_type else node.domain]
            steps.append(
                Step(
                    op,
                    node.name,
                    tuple(node.input),
                    tuple(node.output),
                    attributes,
                    opset,
                    converters[op],
                )
            )
    for name in {info.name for info in graph.output} - defined:
        raise ModelError(f"nothing makes the output {name!r}")
    return OnnxModel(inputs, tuple(map(_describe, graph.output)), arrays, steps)


def _op_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _require_ops(graph: onnx.GraphProto, converters: Mapping[str, object]) -> None:
    used = collections.Counter(map(_op_name, _all_nodes(graph)))
    missing = {
        op: count for op, count in sorted(used.items()) if op not in (*converters, "Constant")
    }
    if missing:
        by_case = {op.lower(): op for op in converters}
        listed = ", ".join(
            f"{op} ({count} node{'s' * (count > 1)}"
            + (f"; did you mean {by_case[op.lower()]!r}?)" if op.lower() in by_case else ")")
            for op, count in missing.items()
        )
        raise UnsupportedError(f"the model uses ops that Treadle does not support: {listed}")


def _all_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    nodes = list(graph.node)
    for node in nodes:  # grows with the bodies of If, Loop and Scan
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return nodes


def _array(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise UnsupportedError(
            f"the data of {tensor.name!r} is in another file; load the model by its path"
        )
    return numpy_helper.to_array(tensor)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _describe(info: onnx.ValueInfoProto) -> TensorInfo:
    if (kind := info.type.WhichOneof("value")) not in ("tensor_type", None):
        raise UnsupportedError(f"{info.name!r} has a {kind}; only tensors are supported")
    tensor = info.type.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else None
        if dim.dim_param in _UNNAMED
        else dim.dim_param
        for dim in tensor.shape.dim
    )
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    return TensorInfo(info.name, dtype, shape if tensor.HasField("shape") else None)
