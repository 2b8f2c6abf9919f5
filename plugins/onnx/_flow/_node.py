"""What the converters of control flow, sequences and optionals get. All others see only tensors."""

from collections.abc import Callable, Sequence

import attrs

from treadle import ModelError, UnsupportedError
from treadle.ir import Array, Value
from treadle.plugins.onnx._flow._containers import AnySequence, Datum, describe
from treadle.plugins.onnx._folding import Folder
from treadle.plugins.onnx._node import OnnxNode


@attrs.define
class Strategy:
    """How one build of a model treats the branches and loops that shapes do not decide.

    A region serves every call, but what it gives is known only as the program runs. If some later
    op cannot work with that, the model is built again with `prefers_guards`.
    """

    prefers_guards: bool = False
    has_regions: bool = False


@attrs.frozen
class FlowNode:
    """`plain` is the same node, with None for each input that is not a tensor."""

    plain: OnnxNode
    inputs: Sequence[Datum | None]
    folder: Folder
    strategy: Strategy

    def __getitem__(self, position: int) -> Datum:
        if position >= len(self.inputs) or (datum := self.inputs[position]) is None:
            raise ModelError(f"it lacks input {position}")
        return datum

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def from_position(self, first: int) -> list[Datum]:
        return [self[position] for position in range(first, len(self.inputs))]

    def tensor(self, position: int) -> Value:
        return as_tensor(self[position], f"input {position}")

    def sequence(self, position: int) -> AnySequence:
        if not isinstance(datum := self[position], AnySequence):
            raise ModelError(f"input {position} must be a sequence, not {describe(datum)}")
        return datum

    def known(self, value: Value) -> Array | None:
        """What a value holds, if constants and the call's shapes alone decide that."""
        return None if self.folder.is_data(value) else self.guarded(value)

    def guarded(self, value: Value) -> Array | None:
        """What a value holds in this call, if a guard can tell that before the program starts."""
        try:
            return self.folder.constant(value)
        except UnsupportedError:
            return None


def as_tensor(datum: Datum, subject: str) -> Value:
    if not isinstance(datum, Value):
        raise ModelError(f"{subject} must be a tensor, not {describe(datum)}")
    return datum


@attrs.frozen
class FlowConverter:
    """Marks a converter that takes a `FlowNode`."""

    function: Callable[[FlowNode], Sequence[Datum]]

    def __call__(self, node: FlowNode) -> Sequence[Datum]:
        return self.function(node)
