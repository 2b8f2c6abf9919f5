"""The operations of a random program with control flow, once in NumPy and once in graph IR.

Every array is a matrix of small whole numbers, so all results are exact. All have the same number
of columns, and any number of rows. `InNumPy` shares no code with the compiler, so it also checks
what `reference` cannot: how bodies are closed, and how a graph is cut into stages.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle import ops
from treadle.ir import Array, DType, Index, Op, Value, below, minimum, require
from treadle.testing._host_call import Negate

MODULUS = 13

Step: TypeAlias = Callable[..., list[Any]]
"""A loop's body: from the counter and the carried matrices to the next ones, and any to stack."""
Arm: TypeAlias = Callable[[], list[Any]]


@attrs.frozen
class InNumPy:
    columns: int

    def least(self, a: int, b: int) -> int:
        return min(a, b)

    def mix(self, x: Array, y: Array, number: int) -> Array:
        """`y` is one row, or has as many as `x`."""
        return np.asarray((x * 3 + y + number) % MODULUS, x.dtype)

    def column_sums(self, x: Array) -> Array:
        return np.asarray(x.sum(0, x.dtype, keepdims=True) % MODULUS)

    def product(self, x: Array, weight: Array) -> Array:
        return np.asarray(x @ weight % MODULUS)

    def rows(self, x: Array, start: int, count: int) -> Array:
        assert 0 <= start <= start + count <= len(x)
        return x[start : start + count]

    def flip(self, x: Array) -> Array:
        return x[::-1]

    def join(self, x: Array, y: Array) -> Array:
        return np.concatenate([x, y])

    def repeat(self, row: Array, count: int) -> Array:
        return np.repeat(row, count, 0)

    def update(self, x: Array, start: int, y: Array, step: int) -> Array:
        """Write every `step`th column of `y` into the rows of `x` from `start` on."""
        result = x.copy()
        result[start : start + len(y), ::step] = y[:, ::step]
        return result

    def places(self, y: Array, limit: int) -> Array:
        return y[:, 0].astype(np.int64) % limit

    def gather(self, x: Array, places: Array) -> Array:
        return x[places]

    def scatter(self, x: Array, places: Array, y: Array, adds: bool) -> Array:
        result = x.copy()
        for place, row in zip(places, y, strict=True):
            result[place] = (result[place] + row) % MODULUS if adds else row
        return result

    def on_host(self, x: Array) -> Array:
        return x

    def size(self, x: Array, limit: int) -> int:
        """A number below `limit` that the data decides."""
        return int(x.sum()) % limit

    def bind_again(self, number: int) -> int:
        return number

    def is_less(self, a: int, b: int) -> bool:
        return a < b

    def is_uneven(self, x: Array, divisor: int) -> bool:
        return self.size(x, divisor) != 0

    def both(self, a: bool, b: bool) -> bool:
        return a and b

    def require_less(self, a: int, b: int) -> None:
        assert a < b

    def check(self, x: Array, flag: bool) -> Array:
        assert flag
        return x

    def cond(self, flag: bool, then: Arm, otherwise: Arm) -> list[Array]:
        return then() if flag else otherwise()

    def loop(
        self, step: Step, initial: list[Any], trips: int | None, *, tested: bool, stacks: bool
    ) -> list[Any]:
        """The last carried values and, with `stacks`, the trips' rows one below the other."""
        carried, stack = initial, [np.empty((0, self.columns), initial[-1].dtype)]
        for trip in itertools.count() if trips is None else range(trips):
            if tested and not carried[0]:
                break
            carried = step(trip, *carried)
            if stacks:
                stack.append(carried.pop())
        return [*carried, np.concatenate(stack)] if stacks else carried


def _wrapped(x: Value) -> Value:
    return ops.cast(ops.elementwise(Op.FLOOR_MOD, ops.cast(x, DType.INT32), MODULUS), x.dtype)


def _remainder(x: Value, divisor: int) -> Value:
    total = ops.cast(ops.reduce(ops.Fold(Op.ADD), x, (0, 1)), DType.INT64)
    return ops.elementwise(Op.FLOOR_MOD, total, divisor)


@attrs.frozen
class InGraph:
    """Each method means what that of `InNumPy` does."""

    columns: int

    def least(self, a: Index, b: Index) -> Index:
        return minimum(a, b)

    def mix(self, x: Value, y: Value, number: Index) -> Value:
        mixed = ops.add(ops.multiply(x, 3), y)
        return _wrapped(ops.add(mixed, ops.cast(ops.size_value(number), x.dtype)))

    def column_sums(self, x: Value) -> Value:
        return _wrapped(ops.reduce(ops.Fold(Op.ADD), x, (0,), keepdims=True))

    def product(self, x: Value, weight: Value) -> Value:
        return _wrapped(ops.matmul(x, weight))

    def rows(self, x: Value, start: Index, count: Index) -> Value:
        return ops.view(x, (count, self.columns), lambda at: (start + at[0], at[1]))

    def flip(self, x: Value) -> Value:
        return ops.flip(x, [0])

    def join(self, x: Value, y: Value) -> Value:
        return ops.concatenate([x, y], 0)

    def repeat(self, row: Value, count: Index) -> Value:
        return ops.view(row, (count, self.columns), lambda at: (0, at[1]))

    def update(self, x: Value, start: Index, y: Value, step: int) -> Value:
        written = ops.slice_axis(y, 1, None, None, step)
        return ops.update(x, written, lambda at: (start + at[0], at[1] * step))

    def places(self, y: Value, limit: Index) -> Value:
        column = ops.cast(ops.view(y, y.shape[:1], lambda at: (at[0], 0)), DType.INT64)
        return ops.elementwise(Op.FLOOR_MOD, column, ops.size_value(limit))

    def gather(self, x: Value, places: Value) -> Value:
        return ops.take_points(x, [places])

    def scatter(self, x: Value, places: Value, y: Value, adds: bool) -> Value:
        result = ops.put_points(x, [places], y, Op.ADD if adds else None)
        return _wrapped(result) if adds else result

    def on_host(self, x: Value) -> Value:
        return ops.elementwise(Op.NEG, Negate(x).output())

    def size(self, x: Value, limit: int) -> Index:
        return ops.run_time_size(_remainder(x, limit), at_most=limit - 1 if limit % 2 else None)

    def bind_again(self, number: Index) -> Index:
        return ops.run_time_size(ops.size_value(number))

    def is_less(self, a: Index, b: Index) -> Value:
        return ops.less(ops.size_value(a), ops.size_value(b))

    def is_uneven(self, x: Value, divisor: int) -> Value:
        return ops.less(0, _remainder(x, divisor))

    def both(self, a: Value, b: Value) -> Value:
        return ops.bitwise_and(a, b)

    def require_less(self, a: Index, b: Index) -> None:
        require(below(a, b), "a random program reads past the last row")

    def check(self, x: Value, flag: Value) -> Value:
        return ops.check(x, flag, "a random program runs a branch that it does not take")

    def cond(self, flag: Value, then: Arm, otherwise: Arm) -> list[Value]:
        return ops.cond(flag, then, otherwise)

    def loop(
        self, step: Step, initial: list[Value], trips: Index | None, *, tested: bool, stacks: bool
    ) -> list[Value]:
        results = ops.loop(step, initial, trips=trips, tested=tested)
        if stacks:
            count, height, _ = results[-1].shape
            results[-1] = ops.reshape(results[-1], (count * height, self.columns))
        return results
