"""The host call of random graphs."""

from typing import ClassVar

import attrs

from treadle.ir import Array, HostCall, TensorType, Value


@attrs.frozen
class Negate(HostCall):
    name: ClassVar[str] = "negate-on-host"

    source: Value

    def infer(self) -> tuple[TensorType, ...]:
        return (self.source.type,)

    def compute(self, *operands: Array) -> Array:
        return -operands[0]
