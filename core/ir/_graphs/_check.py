"""The primitive that fails a call with a message of its own."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs

from treadle._errors import IRError
from treadle.ir._failure import Failure, check_error
from treadle.ir._graphs._graph import Node, Value
from treadle.ir._indices._index import Size
from treadle.ir._types import Array, DType, TensorType


@attrs.frozen
class Check(Node):
    """`value` itself. Computing an element whose `condition` is false fails the call.

    `message` and `error` are those of a `Failure`.
    """

    name: ClassVar[str] = "check"

    value: Value
    condition: Value
    message: str
    error: str = "ValueError"

    def infer(self) -> tuple[TensorType, ...]:
        wanted = TensorType(DType.BOOL, self.value.shape)
        if self.condition.type != wanted:
            raise IRError(
                f"the check {self.failure.message!r} needs a condition of type {wanted},"
                f" not {self.condition.type}"
            )
        Failure(self.message, self.error)  # refuses a message or an error of the wrong kind
        return (self.value.type,)

    @property
    def failure(self) -> Failure:
        return Failure(self.message, self.error)

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        value, condition = operands
        if not condition.all():
            raise check_error(self.failure)
        return [value]
