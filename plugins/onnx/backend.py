"""Treadle as an `onnx.backend`: pass this module wherever ONNX's tools take a backend.

Keyword options are those of `treadle.load`. A `backend` among them overrides the device.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

import treadle

__all__ = ["prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: treadle.Model) -> None:
        self._model = model

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. The inputs are a mapping, a list or one array."""
        names = [info.name for info in self._model.inputs]
        outputs = self._model.run(_by_name(names, inputs), **options)
        return namedtupledict("Outputs", list(outputs))(*outputs.values())


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) != len(names):
        raise treadle.InputError(f"expected the inputs {list(names)}, but got {len(listed)}")
    return dict(zip(names, listed, strict=True))


def _backend_name(device: str) -> str:
    kind, colon, number = device.partition(":")
    if kind not in ("CPU", "CUDA"):
        raise treadle.BackendError(f"a device is 'CPU', 'CUDA' or 'CUDA:n', not {device!r}")
    return "cpu" if kind == "CPU" else f"cuda{colon}{number}"


@functools.cache  # ONNX's test runner asks once for each of its cases
def supports_device(device: str) -> bool:
    """Whether a model can run on `CPU`, `CUDA` or `CUDA:n` here."""
    try:
        run_node(helper.make_node("Neg", ["x"], ["y"]), [np.ones(1, np.float32)], device)
    except treadle.BackendError:
        return False
    return True


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """Load a model. What Treadle cannot compile is an `UnsupportedError`, never a skipped test."""
    return _Prepared(treadle.load(model, **{"backend": _backend_name(device), **options}))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    """Load a model and run it once."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node, by default in the newest opset. Output types are inferred."""
    feeds = _by_name([name for name in node.input if name], inputs)
    graph = helper.make_graph(
        [node],
        "node",
        [_input_info(name, feeds.get(name, ())) for name in dict.fromkeys(node.input) if name],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    opsets = {node.domain: 1, "": onnx.defs.onnx_opset_version()}
    if opset_version is not None:
        opsets[node.domain] = opset_version
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    model = helper.make_model(graph, opset_imports=imports)
    # A model must declare each output that is a sequence or an optional.
    inferred = onnx.shape_inference.infer_shapes(model).graph.output
    for info, found in zip(model.graph.output, inferred, strict=True):
        if found.type.WhichOneof("value") in ("sequence_type", "optional_type"):
            info.CopyFrom(found)
    return run_model(model, feeds, device, **options)


def _input_info(name: str, feed: Any) -> onnx.ValueInfoProto:
    """An array has its own type, a list of arrays is a sequence, and None is an optional."""
    is_sequence = isinstance(feed, list) and all(isinstance(item, np.ndarray) for item in feed)
    sample = next(iter(feed), None) if is_sequence else feed
    element = 0  # undeclared
    if isinstance(sample, np.ndarray) and sample.dtype.isnative and sample.dtype.kind in "biuf":
        element = helper.np_dtype_to_tensor_dtype(sample.dtype)
    kind = helper.make_tensor_type_proto(element, None)
    if is_sequence:
        kind = helper.make_sequence_type_proto(kind)
    return helper.make_value_info(
        name, helper.make_optional_type_proto(kind) if feed is None else kind
    )
