"""Build graph IR from the nodes of an ONNX model, for given input types."""

from __future__ import annotations

import collections
import hashlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle import InputError, IRError, ModelError, UnsupportedError, ops
from treadle.ir import Array, DType, Input, TensorType, Value
from treadle.pipeline import ImportedModel, ModelInputs, TensorInfo, is_narrow
from treadle.plugins.onnx._flow._boundary import input_datum, output_tensors
from treadle.plugins.onnx._flow._containers import Datum
from treadle.plugins.onnx._flow._node import FlowConverter, FlowNode, Strategy, as_tensor
from treadle.plugins.onnx._folding import Folder
from treadle.plugins.onnx._library import Library
from treadle.plugins.onnx._narrow import NarrowValues
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._reading._body import Body, Reference, Step, constant_array
from treadle.plugins.onnx._reading._limits import MOST_NODES, too_deep, too_large

_log = logging.getLogger("treadle")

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
        strategy, folder = Strategy(), Folder(self.weights, inputs)
        try:
            return self._build(inputs, strategy, folder)
        except UnsupportedError as error:
            if not (strategy.has_regions or folder.has_deferred):
                raise
            refusal = error
        folder = Folder(self.weights, inputs, prefers_guards=True)
        try:
            built = self._build(inputs, Strategy(prefers_guards=True), folder)
        except UnsupportedError:
            raise refusal from None
        _log.info("deciding shapes, branches and loops while compiling, because of %s", refusal)
        return built

    def _build(
        self, inputs: ModelInputs, strategy: Strategy, folder: Folder
    ) -> tuple[dict[str, Value], dict[str, Value]]:
        keys = {id(array): key for key, array in self.weights.copy().items()}
        build = _Build(self.library, inputs, folder, strategy, self.weights, keys)
        values: dict[str, Datum | None] = {i.name: input_datum(i, inputs) for i in self.inputs}
        values.update((i.name, inputs[i.name]) for i in self.optional_inputs if i.name in inputs)
        for info in self.inputs:
            if info.is_narrow and isinstance(codes := values[info.name], Value):
                values[info.name] = build.narrow.marked(codes, np.dtype(info.dtype))
        try:
            results = _Scope(build, self.body, values, {}).run()
        except RecursionError:  # a subgraph that is passed to a function runs deeper than it lies
            raise too_deep() from None
        pairs = [*zip(self.outputs, results, strict=True)]
        for info, result in pairs:
            if not info.is_narrow:
                build.narrow.refuse([result], f"in the output {info.name!r}, unless it declares it")
            elif (made := build.narrow.type_of(result)) is None or made != info.dtype:
                raise ModelError(f"the output {info.name!r} is not of its type, {info.dtype}")
        return dict(named for pair in pairs for named in output_tensors(*pair)), build.fixed


@attrs.define
class _Build:
    """What all the bodies of one graph share. `keys` names each weight, by its array's `id`."""

    library: Library
    inputs: ModelInputs
    folder: Folder
    strategy: Strategy
    weights: dict[str, Array]
    keys: dict[int, str]
    fixed: dict[str, Value] = attrs.Factory(dict)
    narrow: NarrowValues = attrs.Factory(NarrowValues)
    steps: int = 0
    streams: collections.Counter[float | None] = attrs.Factory(collections.Counter)
    """How many random streams each seed has given."""

    def count(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_NODES:
            raise too_large()

    def tensor(self, array: Array) -> Value:
        if is_narrow(array.dtype):
            return self.narrow.marked(self.derived(array.view(np.uint8)), array.dtype)
        if (key := self.keys.get(id(array))) is None:
            return ops.constant(array)
        if key not in self.fixed:
            self.fixed[key] = Input(
                TensorType(DType.of(array.dtype), array.shape), True, key
            ).output()
        return self.fixed[key]

    def random_stream(self, seed: float | None) -> tuple[Value, Value]:
        self.streams[seed] += 1
        digest = hashlib.sha256(f"{seed} {self.streams[seed]}".encode()).digest()
        key = ops.constant(int.from_bytes(digest[:8], "little"), DType.UINT64)
        models_seed, call = (ops.take_one(self.inputs.random_state, 0, k) for k in range(2))
        return ops.add(key, models_seed) if seed is None else key, call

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


@attrs.frozen
class Subgraph:
    """An attribute that is a graph. Calling it builds its nodes, which see the enclosing values."""

    _body: Body
    _scope: _Scope

    def __call__(self, *operands: Value) -> list[Value]:
        return [as_tensor(result, "a result of its body") for result in self.run(*operands)]

    def run(self, *operands: Datum) -> list[Datum]:
        """The same, for sequences and optionals too."""
        body, outer = self._body, self._scope
        if len(operands) != len(names := [n for n in body.inputs if n not in body.arrays]):
            raise ModelError(f"its body takes {len(names)} inputs, and gets {len(operands)}")
        values: dict[str, Datum | None] = dict(zip(names, operands, strict=True))
        results = _Scope(outer.build, body, values, outer.attributes, outer).run()
        outer.narrow.refuse(results, "as a result of a branch or a loop")
        return results

    @property
    def ops(self) -> list[str]:
        return [step.op for step in self._body.steps]

    def declared_rank(self, position: int) -> int:
        return self._body.ranks[position]

    def hands_on(self, input_position: int, output_position: int) -> bool:
        """Whether an output is just an input, perhaps by way of Identity nodes."""
        name = self._body.outputs[output_position]
        for step in reversed(self._body.steps):
            if step.op == "Identity" and name in step.outputs:
                name = step.inputs[0]
        return name == self._body.inputs[input_position]


@attrs.frozen(eq=False)
class _Scope:
    """One run through a body. `attributes` are those of the call of the function that it is in."""

    build: _Build
    body: Body
    values: dict[str, Datum | None]
    attributes: Mapping[str, Any]
    outer: _Scope | None = None

    def run(self) -> list[Datum]:
        self.build.count(len(self.body.steps) or 1)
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

    def _result(self, name: str) -> Datum:
        if (value := self._value(name)) is None:
            raise ModelError(f"nothing makes the output {name!r}")
        return value

    def _value(self, name: str) -> Datum | None:
        if not name:
            return None
        if name not in self.values:
            if name not in self.body.arrays:
                return self.outer._value(name) if self.outer else None
            self.values[name] = self.build.tensor(self.body.arrays[name])
        return self.values[name]

    def _apply(self, step: Step) -> Sequence[Datum]:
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
        return self._convert(step, operands, attributes)

    @property
    def narrow(self) -> NarrowValues:
        return self.build.narrow

    def weight(self, array: Array) -> Value:
        return self.build.derived(array)

    def random_stream(self, seed: float | None) -> tuple[Value, Value]:
        return self.build.random_stream(seed)

    def convert(
        self, step: Step, operands: Sequence[Value | None], attributes: dict[str, Any]
    ) -> Sequence[Value]:
        """What `OnnxNode.apply` calls."""
        results = self._convert(step, operands, attributes)
        return [as_tensor(result, f"a result of {step.op}") for result in results]

    def _convert(
        self, step: Step, operands: Sequence[Datum | None], attributes: dict[str, Any]
    ) -> Sequence[Datum]:
        build, library = self.build, self.build.library
        if function := library.functions.get((step.op, step.overload)):
            return self._call(function, operands, attributes)
        handed_on = build.narrow.type_of_results(step.op, operands)
        tensors = [operand if isinstance(operand, Value) else None for operand in operands]
        if not isinstance(library.converters.get(step.op), FlowConverter):
            for position, operand in enumerate(operands):
                if operand is not None and tensors[position] is None:
                    if step.op == "Identity":
                        return [operand]
                    as_tensor(operand, f"input {position}")
        found = library.find(step, attributes, tensors)
        if isinstance(found, Body):
            return self._call(found, library.arguments(step, tensors), attributes)
        node = OnnxNode(tensors, len(step.outputs), step.opset, attributes, build.folder, self)
        is_flow = isinstance(found, FlowConverter)
        made = found(FlowNode(node, operands, build.folder, build.strategy) if is_flow else node)
        for name in node._unread:
            raise UnsupportedError(f"the attribute {name!r} is not supported")
        results = [made] if isinstance(made, Value) else list(made)
        if handed_on is None:
            return results
        return [build.narrow.marked(codes, handed_on) for codes in results]

    def _call(
        self, function: Body, operands: Sequence[Datum | None], attributes: Mapping[str, Any]
    ) -> list[Datum]:
        if any(operands[len(function.inputs) :]):
            raise ModelError(f"it has {len(operands)} inputs, and takes {len(function.inputs)}")
        values = dict(zip(function.inputs, operands, strict=False))
        return _Scope(self.build, function, values, {**function.defaults, **attributes}).run()


def _place(step: Step) -> str:
    return f"{step.op} node {step.name or next(filter(None, step.outputs), '')!r}"
