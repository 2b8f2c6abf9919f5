"""Build graph IR from the nodes of an ONNX model, for given input types."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle import InputError, IRError, ModelError, UnsupportedError, ops
from treadle.ir import Array, DType, Input, TensorType, Value
from treadle.pipeline import ImportedModel, ModelInputs, TensorInfo
from treadle.plugins.onnx._folding import Folder
from treadle.plugins.onnx._library import Library
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._reading._body import Body, Reference, Step, constant_array
from treadle.plugins.onnx._reading._limits import MOST_NODES, too_deep, too_large

LARGEST_CONSTANT = 64  # elements: enough for any shape. Larger arrays are weights.


@attrs.frozen
class OnnxModel(ImportedModel):
    inputs: tuple[TensorInfo, ...]
    optional_inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    weights: dict[str, Array]
    body: Body
    library: Library

    def build(self, inputs: ModelInputs) -> tuple[dict[str, Value], dict[str, Value]]:
        keys = {id(array): key for key, array in self.weights.copy().items()}
        build = _Build(self.library, Folder(self.weights, inputs), self.weights, keys)
        try:
            results = _Scope(build, self.body, dict(inputs), {}).run()
        except RecursionError:  # a subgraph that is passed to a function runs deeper than it lies
            raise too_deep() from None
        return dict(zip(self.body.outputs, results, strict=True)), build.fixed


@attrs.define
class _Build:
    """What all the bodies of one graph share. `keys` names each weight, by its array's `id`."""

    library: Library
    folder: Folder
    weights: dict[str, Array]
    keys: dict[int, str]
    fixed: dict[str, Value] = attrs.Factory(dict)
    steps: int = 0

    def expect(self, steps: int) -> None:
        if self.steps + steps > MOST_NODES:
            raise too_large()

    def tensor(self, array: Array) -> Value:
        if (key := self.keys.get(id(array))) is None:
            return ops.constant(array)
        if key not in self.fixed:
            self.fixed[key] = Input(
                TensorType(DType.of(array.dtype), array.shape), True, key
            ).output()
        return self.fixed[key]

    def derived(self, array: Array) -> Value:
        """An array from a converter. Its contents name it, so all of a model's graphs share it."""
        if array.size > LARGEST_CONSTANT:
            array = np.ascontiguousarray(array)
            digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
            digest.update(array.view(np.uint8).data)
            key = f"table#{digest.hexdigest()[:32]}"
            array = self.weights.setdefault(key, array)
            self.keys[id(array)] = key
        return self.tensor(array)


@attrs.define
class Subgraph:
    """An attribute that is a graph. Calling it builds its nodes, which see the enclosing values."""

    _body: Body
    _scope: _Scope
    _steps: int = 0  # of the last call

    def expect(self, calls: int) -> None:
        """Refuse now if this many calls like the last would make the model too large."""
        self._scope.build.expect(calls * self._steps)

    def __call__(self, *operands: Value) -> list[Value]:
        body, outer = self._body, self._scope
        if len(operands) != len(names := [n for n in body.inputs if n not in body.arrays]):
            raise ModelError(f"its body takes {len(names)} inputs, and gets {len(operands)}")
        values: dict[str, Value | None] = dict(zip(names, operands, strict=True))
        before = outer.build.steps
        results = _Scope(outer.build, body, values, outer.attributes, outer).run()
        self._steps = outer.build.steps - before
        return results


@attrs.frozen(eq=False)
class _Scope:
    """One run through a body. `attributes` are those of the call of the function that it is in."""

    build: _Build
    body: Body
    values: dict[str, Value | None]
    attributes: Mapping[str, Any]
    outer: _Scope | None = None

    def run(self) -> list[Value]:
        self.build.steps += len(self.body.steps) or 1
        self.build.expect(0)
        for step in self.body.steps:
            try:
                results = self._apply(step)
                if any(step.outputs[len(results) :]):
                    raise UnsupportedError(f"only {len(results)} of its outputs are supported")
            except (InputError, UnsupportedError, ModelError) as error:
                raise type(error)(f"{_place(step)}: {error}") from None
            except (IRError, AttributeError, TypeError, ValueError, IndexError) as error:
                raise ModelError(f"{_place(step)} is malformed: {error}") from error
            self.values.update(zip(step.outputs, results, strict=False))
        return [self._result(name) for name in self.body.outputs]

    def _result(self, name: str) -> Value:
        if (value := self._value(name)) is None:
            raise ModelError(f"nothing makes the output {name!r}")
        return value

    def _value(self, name: str) -> Value | None:
        if not name:
            return None
        if name not in self.values:
            if name not in self.body.arrays:
                return self.outer._value(name) if self.outer else None
            self.values[name] = self.build.tensor(self.body.arrays[name])
        return self.values[name]

    def _apply(self, step: Step) -> Sequence[Value]:
        operands, attributes = [self._value(name) for name in step.inputs], {}
        for name, attribute in step.attributes.items():
            if isinstance(attribute, Body):
                attributes[name] = Subgraph(attribute, self)
            elif not isinstance(attribute, Reference):
                attributes[name] = attribute
            elif attribute.name in self.attributes:
                attributes[name] = self.attributes[attribute.name]
        if step.op == "Constant":
            return [self.build.tensor(constant_array(step.name, attributes))]
        return self.convert(step, operands, attributes)

    def weight(self, array: Array) -> Value:
        return self.build.derived(array)

    def convert(
        self, step: Step, operands: Sequence[Value | None], attributes: dict[str, Any]
    ) -> Sequence[Value]:
        found = self.build.library.find(step, attributes, operands)
        if isinstance(found, Body):
            return self._call(found, self.build.library.arguments(step, operands), attributes)
        node = OnnxNode(
            operands, len(step.outputs), step.opset, attributes, self.build.folder, self
        )
        made = found(node)
        for name in node._unread:
            raise UnsupportedError(f"the attribute {name!r} is not supported")
        return [made] if isinstance(made, Value) else list(made)

    def _call(
        self, function: Body, operands: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> list[Value]:
        if any(operands[len(function.inputs) :]):
            raise ModelError(f"it has {len(operands)} inputs, and takes {len(function.inputs)}")
        values = dict(zip(function.inputs, operands, strict=False))
        return _Scope(self.build, function, values, {**function.defaults, **attributes}).run()


def _place(step: Step) -> str:
    return f"{step.op} node {step.name or next(filter(None, step.outputs), '')!r}"
