"""What a reduction does with its elements."""

from collections.abc import Sequence
from typing import ClassVar, TypeAlias

import attrs

from treadle.ir._expr import Expr
from treadle.ir._types import Array, DType

State: TypeAlias = tuple[Expr, ...]


@attrs.frozen
class Reducer:
    """(identity, lift, combine, finish) over a tuple of scalars.

    `combine` must be associative and commutative, and right for two empty states: schedules
    regroup and reorder the elements, and pad them with the identity.
    """

    name: ClassVar[str]

    def identity(self, dtypes: Sequence[DType]) -> State:
        """The state of no elements, given the dtypes of the operands."""
        raise NotImplementedError

    def lift(self, elements: State, position: Expr) -> State:
        """The state of one element, whose row-major place among the reduced axes is `position`."""
        return elements

    def combine(self, left: State, right: State) -> State:
        raise NotImplementedError

    def finish(self, state: State) -> State:
        """The outputs."""
        return state

    def evaluate(self, operands: Sequence[Array]) -> Sequence[Array]:
        """The outputs according to NumPy, reducing the last axis."""
        raise NotImplementedError
