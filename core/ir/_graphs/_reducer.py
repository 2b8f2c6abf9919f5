"""What a reduction or a scan does with its elements."""

from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir._kernels._expr import Apply, Expr, Literal, Temp
from treadle.ir._types import Array, DType

State: TypeAlias = tuple[Expr, ...]
"""A tuple of scalar expressions."""


@attrs.frozen
class Reducer:
    """(identity, lift, combine, finish) over a tuple of scalars.

    `combine` must be associative, and right for two empty states: schedules regroup the elements
    and pad them with the identity. A reduction also reorders them; a scan does not.
    """

    name: ClassVar[str] = "reducer"

    def identity(self, dtypes: Sequence[DType]) -> State:
        """The state of no elements, given the dtypes of the operands."""
        raise NotImplementedError

    def lift(self, elements: State, position: Expr) -> State:
        """The state of one element, whose row-major place among the reduced axes is `position`."""
        return elements

    def combine(self, left: State, right: State) -> State:
        """Two states as one."""
        raise NotImplementedError

    def _absorb(self, state: State, elements: State, position: Expr) -> State:
        """The state after an element that lies past all those in it. There may be a cheaper way."""
        return self.combine(state, self.lift(elements, position))

    def finish(self, state: State) -> State:
        """The outputs."""
        return state

    def evaluate(self, operands: Sequence[Array]) -> Sequence[Array]:
        """The outputs according to NumPy, reducing the last axis."""
        state, empty = _lifted(self, operands), _empty(self, operands)
        while (length := state[0].shape[-1]) != 1:
            if length % 2 or not length:
                state = [np.concatenate(pair, -1) for pair in zip(state, empty, strict=True)]
            else:
                halves = ([part[..., k::2] for part in state] for k in (0, 1))
                state = _on_arrays(self.combine, *halves)
        return _on_arrays(self.finish, [part[..., 0] for part in state])

    def _prefixes(self, operands: Sequence[Array]) -> Sequence[Array]:
        """The outputs for every prefix of the last axis. Doubling keeps rounding errors small."""
        state, distance = _lifted(self, operands), 1
        while distance < operands[0].shape[-1]:
            earlier, later = [p[..., :-distance] for p in state], [p[..., distance:] for p in state]
            pairs = zip(state, _on_arrays(self.combine, earlier, later), strict=True)
            state = [np.concatenate([old[..., :distance], new], -1) for old, new in pairs]
            distance *= 2
        return _on_arrays(self.finish, state)


def _lifted(reducer: Reducer, operands: Sequence[Array]) -> list[Array]:
    positions = np.arange(operands[0].shape[-1], dtype=np.int64)
    return _on_arrays(lambda elements, at: reducer.lift(elements, *at), operands, [positions])


def _empty(reducer: Reducer, operands: Sequence[Array]) -> list[Array]:
    identity = reducer.identity([DType.of(array.dtype) for array in operands])
    return [np.broadcast_to(_value(part, {}), (*operands[0].shape[:-1], 1)) for part in identity]


def _on_arrays(method: Callable[..., State], *states: Sequence[Array]) -> list[Array]:
    known: dict[Expr, Array] = {}
    arguments = [tuple(Temp(DType.of(array.dtype)) for array in state) for state in states]
    for temps, state in zip(arguments, states, strict=True):
        known.update(zip(temps, state, strict=True))
    return [np.broadcast_to(_value(part, known), states[0][0].shape) for part in method(*arguments)]


def _value(expr: Expr, known: dict[Expr, Array]) -> Array:
    if expr not in known:
        match expr:
            case Literal(value, dtype):
                known[expr] = np.asarray(value, dtype.numpy)
            case Apply(op, operands, dtype):
                known[expr] = op.evaluate([_value(operand, known) for operand in operands], dtype)
            case _:
                raise IRError("a reducer may use only its arguments, literals and operations")
    return known[expr]
