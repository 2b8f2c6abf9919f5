"""A run of ATen ops as plain data, and the importer that builds graph IR from it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs

from treadle import ops
from treadle.ir import Array, DType, Value
from treadle.pipeline import ImportedModel, Importer, ModelInputs, TensorInfo
from treadle.plugins.torch._numbers import as_value
from treadle.plugins.torch._steps import Builder, Converters, Step, Tensor


@attrs.frozen
class Port:
    """A tensor that enters or leaves, with its axes in the `order` that they have in memory."""

    name: str
    tensor: Tensor
    order: tuple[int, ...]

    @property
    def info(self) -> TensorInfo:
        shape = tuple(self.tensor.shape[axis] for axis in self.order)
        return TensorInfo(self.name, self.tensor.dtype.numpy, shape)

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.order.index, range(len(self.order))))


# The last output of a part that has assertions. No node of an fx graph has such a name.
VERDICT = Port("assertions hold", Tensor(DType.BOOL, ()), ())


@attrs.frozen
class Part:
    """Steps by name, with what they read and what the rest of the graph reads of them.

    `integers` has the name and the extent's name of each integer that is an input. One that no
    tensor has as an extent is `carried` as that of an empty array: `(0, n)`, or `(0, -n, 1)`.
    """

    inputs: tuple[Port, ...]
    integers: Mapping[str, str]
    steps: Mapping[str, Step]
    outputs: tuple[Port, ...]
    writes: Mapping[str, str] = attrs.Factory(dict)
    """The input that each of these outputs is stored in."""

    @property
    def carried(self) -> list[str]:
        known = {extent for port in self.inputs for extent in port.tensor.shape}
        return [name for name, extent in self.integers.items() if extent not in known]

    @property
    def dynamic(self) -> dict[str, Sequence[int]]:
        """The symbolic axes of each input, as `treadle.load` takes them."""
        shapes = {port.name: port.info.shape or () for port in self.inputs}
        named = {k: [a for a, n in enumerate(s) if isinstance(n, str)] for k, s in shapes.items()}
        return {**named, **dict.fromkeys(self.carried, (1,))}


class _ImportedPart(ImportedModel):
    def __init__(self, part: Part, converters: Converters) -> None:
        self._part, self._converters = part, converters
        carriers = (TensorInfo(name, None, None) for name in part.carried)
        self.inputs = (*(port.info for port in part.inputs), *carriers)
        self.outputs = tuple(port.info for port in part.outputs)
        self.writes = part.writes
        self.weights = dict[str, Array]()  # any tensor may have changed since the last call

    def build(self, inputs: ModelInputs) -> tuple[dict[str, Value], dict[str, Value]]:
        part, builder = self._part, Builder(self._converters)
        values, extents = builder.values, builder.extents
        for port in part.inputs:
            values[port.name] = value = ops.transpose(inputs[port.name], port.inverse)
            pairs = zip(port.tensor.shape, value.shape, strict=True)
            extents.update((name, extent) for name, extent in pairs if isinstance(name, str))
        for name in part.carried:
            _, magnitude, *negative = inputs[name].shape
            extents[part.integers[name]] = -magnitude if negative else magnitude
        values.update((name, extents[extent]) for name, extent in part.integers.items())
        for name, step in part.steps.items():
            values[name] = builder.build(step)
        values[VERDICT.name] = builder.verdict
        return {p.name: ops.transpose(as_value(values[p.name]), p.order) for p in part.outputs}, {}


class PartImporter(Importer):
    """Reads the parts that the `torch.compile` backend cuts an ATen graph into."""

    name: ClassVar[str] = "torch"

    def accepts(self, source: object) -> bool:
        return isinstance(source, Part)

    def read(self, source: Any, converters: Converters) -> ImportedModel:
        return _ImportedPart(source, converters)
