"""Build graph IR from the nodes of an ONNX model, for given input types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from treadle import InputError, IRError, ModelError, UnsupportedError, ops
from treadle.ir import Array, DType, Input, TensorType, Value
from treadle.pipeline import ImportedModel, TensorInfo
from treadle.plugins.onnx._folding import Folder
from treadle.plugins.onnx._node import OnnxNode

_LARGEST_CONSTANT = 64  # elements: enough for any shape. Larger arrays are weights.


@attrs.frozen
class Step:
    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int
    convert: Callable[[OnnxNode], Value | Sequence[Value]]


@attrs.frozen
class OnnxModel(ImportedModel):
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    weights: Mapping[str, Array]
    steps: Sequence[Step]

    def build(self, inputs: Mapping[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
        values, fixed, folder = dict(inputs), {}, Folder(self.weights)

        def value(name: str) -> Value:
            if name not in values:
                array = self.weights[name]
                if array.size <= _LARGEST_CONSTANT:
                    values[name] = ops.constant(array)
                else:
                    type_ = TensorType(DType.of(array.dtype), array.shape)
                    values[name] = fixed[name] = Input(type_, True, name).output()
            return values[name]

        for step in self.steps:
            place = f"{step.op} node {step.name or step.outputs[0]!r}"
            try:
                operands = [value(name) if name else None for name in step.inputs]
                node = OnnxNode(
                    operands, len(step.outputs), step.opset, dict(step.attributes), folder
                )
                made = step.convert(node)
                results = [made] if isinstance(made, Value) else list(made)
                for name in node._unread:
                    raise UnsupportedError(f"the attribute {name!r} is not supported")
                if any(step.outputs[len(results) :]):
                    raise UnsupportedError(f"only {len(results)} of its outputs are supported")
            except (InputError, UnsupportedError, ModelError) as error:
                raise type(error)(f"{place}: {error}") from None
            except (IRError, AttributeError, TypeError, ValueError, IndexError) as error:
                raise ModelError(f"{place} is malformed: {error}") from error
            values.update(zip(step.outputs, results, strict=False))
        return {info.name: value(info.name) for info in self.outputs}, fixed
