"""What a converter of the `onnx` front end gets."""

from collections.abc import Sequence
from typing import Any, Protocol

import attrs

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import Array, Index, Value, expect_at_most
from treadle.plugins.onnx._folding import Folder
from treadle.plugins.onnx._narrow import NarrowValues
from treadle.plugins.onnx._reading._body import Step

_REQUIRED = object()
_APPLIED_OPSET = 23  # what `apply` means by an op, whatever opset the model has


class _Converter(Protocol):
    """The part of the importer that a node calls back."""

    @property
    def narrow(self) -> NarrowValues: ...

    def weight(self, array: Array) -> Value: ...

    def random_stream(self, seed: float | None) -> tuple[Value, Value]: ...

    def convert(
        self, step: Step, operands: Sequence[Value | None], attributes: dict[str, Any]
    ) -> Sequence[Value]: ...


@attrs.frozen
class OnnxNode:
    """One node of an ONNX model. An attribute that its converter never reads is refused."""

    inputs: Sequence[Value | None]
    output_count: int
    opset: int
    _unread: dict[str, Any]
    _folder: Folder
    _converter: _Converter

    def optional(self, position: int) -> Value | None:
        """An input, or None if it is absent. `node[position]` gives one that must be there."""
        return self.inputs[position] if position < len(self.inputs) else None

    def __getitem__(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise ModelError(f"it lacks input {position}")
        return value

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        """Read an attribute, once."""
        if (value := self._unread.pop(name, default)) is _REQUIRED:
            raise ModelError(f"it lacks the attribute {name!r}")
        return value

    def _value(self, source: int | Value) -> Value:
        return source if isinstance(source, Value) else self[source]

    def is_data(self, source: int | Value) -> bool:
        """Whether an input takes more than constants, shapes and loop counters to compute."""
        return self._folder.is_data(self._value(source))

    def numbers(self, source: int | Value) -> list[Any]:
        """The elements of a small input, or of a value that the converter has built.

        Each is a float, an index that follows from shapes, or else a value of rank 0.
        """
        return self._folder.numbers(self._value(source))

    def integers(self, source: int | Value) -> list[Index | Value]:
        """`numbers`, for integers. The values among them are int64."""
        return self._folder.integers(self._value(source))

    def extents(self, position: int | Value) -> list[Index]:
        """`integers` as indices, which hold run-time sizes where the data decides them."""
        return self._folder.extents(self._value(position))

    def sizes(self, source: int | Value, *, at_most: Index | None = None) -> list[Index]:
        """`extents`, for integers that may not be negative. `at_most` is a promise about them."""
        sizes = [
            ops.run_time_size(number, at_most=at_most) if isinstance(number, Value) else number
            for number in self.integers(source)
        ]
        if not all(expect_at_most(0, size, "an extent is negative") for size in sizes):
            raise InputError("an extent is negative")
        return sizes

    def size(self, source: int | Value, *, at_most: Index | None = None) -> Index:
        """`sizes`, for one integer."""
        (size,) = self.sizes(source, at_most=at_most)
        return size

    def constant(self, position: int) -> Array:
        """An input's contents. The program is specialised on whatever in a call decides them.

        It is for what changes the program's structure, such as an axis.
        """
        return self._folder.constant(self[position])

    def weight(self, array: Array) -> Value:
        """An array that the converter made. A large one becomes a weight of the model."""
        return self._converter.weight(array)

    def random_stream(self, seed: float | None = None) -> tuple[Value, Value]:
        """A key and a nonce for `ops.random_bits`, which no other node or call gets.

        They follow from `seed`, or without one from the model's.
        """
        return self._converter.random_stream(seed)

    def apply(
        self, op: str, *inputs: Value | None, outputs: int = 1, **attributes: Any
    ) -> list[Value]:
        """The first outputs of another op, as opset 23 defines it. None omits an attribute."""
        given = {name: value for name, value in attributes.items() if value is not None}
        step = Step(op, "", "", (), tuple(map(str, range(outputs))), given, _APPLIED_OPSET)
        return list(self._converter.convert(step, inputs, given)[:outputs])


def narrow_values(node: OnnxNode) -> NarrowValues:
    """For the converters that read or make types such as float8 and int4."""
    return node._converter.narrow


def operands(node: OnnxNode) -> list[Value]:
    """All the inputs, none of which may be absent."""
    return [node[position] for position in range(len(node.inputs))]


def listed(node: OnnxNode, name: str, default: Any) -> Any:
    """An attribute that is a list. Some exporters write an empty one to mean the default."""
    return node.attribute(name, None) or default


def integers(node: OnnxNode, position: int, attribute: str) -> list[int] | None:
    """A list that older opsets give as an attribute and newer ones as an optional input."""
    if node.optional(position) is None:
        found = node.attribute(attribute, None)
        return None if found is None else list(found)
    return _specialised(node, position)


def _specialised(node: OnnxNode, position: int) -> list[int]:
    if (dtype := node[position].dtype).kind not in "iu":
        raise UnsupportedError(f"a shape, axis or bound must be an integer, not {dtype}")
    return list(node.constant(position).reshape(-1).tolist())


def integer(node: OnnxNode, position: int) -> int:
    """An input that is one integer, on which the program's structure depends."""
    (number,) = _specialised(node, position)
    return number


def as_value(number: Index | Value) -> Value:
    """One of `node.integers` as an int64 of rank 0."""
    return number if isinstance(number, Value) else ops.size_value(number)
