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
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(node.input) if name],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    opsets = {node.domain: 1, "": onnx.defs.onnx_opset_version()}
    if opset_version is not None:
        opsets[node.domain] = opset_version
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return run_model(helper.make_model(graph, opset_imports=imports), feeds, device, **options)
