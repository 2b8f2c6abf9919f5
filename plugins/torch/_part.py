"""A run of ATen ops as plain data, and the importer that builds graph IR from it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import attrs

from treadle import IRError, ops
from treadle.ir import Array, DType, Index, Value, format_shape, is_equal, is_less, specialise
from treadle.ir import maximum as greater
from treadle.ir import minimum as lesser
from treadle.pipeline import ImportedModel, Importer, ModelInputs, TensorInfo

Converters: TypeAlias = Mapping[str, Callable[..., Any]]


def _signed(divide: Callable[[Any, Any], Any], sign: int) -> Callable[[Index, Index], Index]:
    """A division of indices for any divisor. `sign` is its result's when both change theirs."""
    return lambda a, b: divide(-a, -b) * sign if is_less(b, 0) else divide(a, b)


# What an fx graph computes with in Python, by the function's name.
PYTHON: Converters = {
    **{f.__name__: f for f in (operator.add, operator.sub, operator.mul, operator.neg)},
    "floordiv": _signed(operator.floordiv, 1),
    "mod": _signed(operator.mod, -1),
    "sym_max": greater,
    "sym_min": lesser,
    "sym_sum": sum,
    "getitem": lambda results, position: results[specialise(position)],
}


@attrs.frozen
class Ref:
    """An argument that is an input, or the result of an earlier step."""

    name: str


@attrs.frozen
class Tensor:
    """What torch knows of a tensor. Symbolic extents are names, and equal names are equal."""

    dtype: DType
    shape: tuple[int | str, ...]


@attrs.frozen
class Call:
    """The results that torch expects of an op. A converter gets it before the op's arguments."""

    dtypes: tuple[DType | None, ...]
    shapes: tuple[tuple[Index | None, ...], ...]
    """An extent is None if it is symbolic, and no earlier tensor has it."""
    on_cpu: bool = attrs.field(default=True, kw_only=True)
    """Whether eager torch would run its CPU kernel, which may round otherwise than CUDA's."""

    @property
    def dtype(self) -> DType:
        """That of the first result."""
        return next(filter(None, self.dtypes))


@attrs.frozen
class Step:
    """One op. `results` is empty if it gives a size, and has None for an absent tensor."""

    op: str
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[Tensor | None, ...]
    is_list: bool
    on_cpu: bool = attrs.field(default=True, kw_only=True)

    def build(
        self, converters: Converters, values: Mapping[str, Any], extents: dict[str, Index]
    ) -> Any:
        """The results, given the earlier ones. It adds the extents that it is the first to have."""

        def resolve(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return [*map(resolve, argument)]
            return values[argument.name] if isinstance(argument, Ref) else argument

        arguments = resolve(self.arguments)
        if self.op in PYTHON:
            return PYTHON[self.op](*arguments)
        shapes = (result.shape if result else () for result in self.results)
        call = Call(
            tuple(result.dtype if result else None for result in self.results),
            tuple(tuple(extents.get(n) if isinstance(n, str) else n for n in s) for s in shapes),
            on_cpu=self.on_cpu,
        )
        made = converters[self.op](call, *arguments, **{k: resolve(v) for k, v in self.keywords})
        if not self.results:
            return made
        results = [
            expected and value and self._conform(value, expected, extents)
            for value, expected in zip(made if self.is_list else [made], self.results, strict=True)
        ]
        return results if self.is_list else results[0]

    def _conform(self, value: Value, expected: Tensor, extents: dict[str, Index]) -> Value:
        """The value in torch's dtype. Fusion needs extents that are equal to be spelled alike."""
        shape = [
            extents.setdefault(name, extent) if isinstance(name, str) else name
            for name, extent in zip(expected.shape, value.shape, strict=False)
        ]
        if len(expected.shape) != len(value.shape) or not all(map(is_equal, shape, value.shape)):
            raise IRError(
                f"the converter of {self.op} gave the shape {format_shape(value.shape)}, where"
                f" torch has {expected.shape}"
            )
        return ops.cast(ops.broadcast_to(value, shape), expected.dtype)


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
        self.weights = dict[str, Array]()  # any tensor may have changed since the last call

    def build(self, inputs: ModelInputs) -> tuple[dict[str, Value], dict[str, Value]]:
        part, values, extents = self._part, dict[str, Any](), dict[str, Index]()
        for port in part.inputs:
            values[port.name] = value = ops.transpose(inputs[port.name], port.inverse)
            pairs = zip(port.tensor.shape, value.shape, strict=True)
            extents.update((name, extent) for name, extent in pairs if isinstance(name, str))
        for name in part.carried:
            _, magnitude, *negative = inputs[name].shape
            extents[part.integers[name]] = -magnitude if negative else magnitude
        values.update((name, extents[extent]) for name, extent in part.integers.items())
        for name, step in part.steps.items():
            values[name] = step.build(self._converters, values, extents)
        return {p.name: ops.transpose(values[p.name], p.order) for p in part.outputs}, {}


class PartImporter(Importer):
    """Reads the parts that the `torch.compile` backend cuts an ATen graph into."""

    name: ClassVar[str] = "torch"

    def accepts(self, source: object) -> bool:
        return isinstance(source, Part)

    def read(self, source: Any, converters: Converters) -> ImportedModel:
        return _ImportedPart(source, converters)
