"""Seeded random programs with nested loops and branches, updates and run-time sizes.

A program is not stored. It is run twice with the same random choices, on arrays and on graph
values. So no choice may depend on data or on a shape, and each step must suit any number of rows.
A body has a seed of its own, so that it makes the same choices however often it runs.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from treadle.ir import DType, Graph, Index, Input, Size, TensorType, staged
from treadle.testing._matrices import MODULUS, InGraph, InNumPy
from treadle.testing._sample import Sample

_MOST_TRIPS = 4
_MOST_ADDED = 3  # rows in a step, so that no array doubles in every trip


def random_control_flow(seed: int, *, depth: int = 2) -> Sample:
    """A small graph with loops and branches, nested up to `depth`, that always ends.

    Its results are exact, and the sample's `expected` has them from plain NumPy.
    """
    choices = random.Random(f"control flow {seed}")
    data = np.random.default_rng(choices.getrandbits(64))
    dtype = DType.INT32 if seed % 4 == 1 else DType.FLOAT32
    columns, usual = choices.choice((1, 2, 3, 8, 17, 33)), choices.choice((2, 3, 5, 9))
    lengths = [usual, usual, choices.choice((0, 1, 4, 35)), columns]
    arrays = [data.integers(0, MODULUS, (n, columns)).astype(dtype.numpy) for n in lengths]
    sizes = {Size("rows"): usual} if choices.random() < 0.4 else {}
    extents: list[Index] = [*sizes, *sizes, *lengths[2:]] if sizes else [*lengths]
    is_fixed = [False, False, choices.random() < 0.5, choices.random() < 0.8]
    inputs = tuple(
        Input(TensorType(dtype, (extent, columns)), fixed, f"x{k}").output()
        for k, (extent, fixed) in enumerate(zip(extents, is_fixed, strict=True))
    )

    def run(do: InNumPy | InGraph, given: Sequence[Any]) -> list[Any]:
        *matrices, weight = given
        block = _Block(do, random.Random(f"steps {seed}"), depth, weight, matrices, [0, 1, 2])
        block.calls_host = seed % 5 == 2 and dtype is DType.FLOAT32
        block.grow(1)
        block.add(block.random.choice((_loop, _loop, _branch)) if depth else _size)
        block.grow(block.random.randint(1, 3))
        return block.unread()

    graph = staged(Graph(inputs, tuple(run(InGraph(columns), inputs)), tuple(sizes)))
    return Sample(graph, arrays, tuple(sizes.values()), expected=run(InNumPy(columns), arrays))


@attrs.define
class _Block:
    """The whole program or a body, with the matrices and the numbers that its steps may use."""

    do: Any
    """An `InNumPy` or an `InGraph`."""
    random: random.Random
    depth: int
    weight: Any
    matrices: list[Any]
    numbers: list[Any]
    """Small constants, counters and run-time sizes. None is negative."""
    calls_host: bool = False
    _unread: set[int] = attrs.Factory(set)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def matrix(self) -> Any:
        """Most often one that nothing reads yet, so that few steps are dead code."""
        fresh = self._unread and self.chance(0.6)
        position = self.random.choice(sorted(self._unread) if fresh else range(len(self.matrices)))
        self._unread.discard(position)
        return self.matrices[position]

    def number(self) -> Any:
        return self.numbers[-1] if self.chance(0.5) else self.random.choice(self.numbers)

    def unread(self) -> list[Any]:
        return [self.matrices[position] for position in sorted(self._unread)]

    def keep(self, matrices: Sequence[Any]) -> None:
        self._unread.update(range(len(self.matrices), len(self.matrices) + len(matrices)))
        self.matrices += matrices

    def add(self, step: Callable[["_Block", Any], list[Any]]) -> None:
        self.keep(step(self, self.matrix()))

    def grow(self, count: int) -> None:
        steps = [*_SAME_SHAPE, *_ANY_SHAPE]
        if self.depth:
            steps += [_loop, _loop, _branch, _branch]
        if self.calls_host:
            steps += [_on_host, _on_host]
        for _ in range(count):
            self.add(self.random.choice(steps))

    def bodies(self) -> Callable[[], "_Block"]:
        """A function that gives a new body, with the same choices ahead of it each time."""
        seed = self.random.getrandbits(64)
        return lambda: attrs.evolve(
            self,
            random=random.Random(seed),
            depth=max(self.depth - 1, 0),
            matrices=[*self.matrices],
            numbers=[*self.numbers],
            unread=set(),
        )

    def shaped_like(self, x: Any) -> Any:
        """A matrix with the shape of `x`, which may be `x` itself."""
        return x if self.chance(0.15) else self.random.choice(_SAME_SHAPE)(self, x)[0]


def _mix(b: _Block, x: Any) -> list[Any]:
    other = b.do.flip(x) if b.chance(0.3) else b.do.column_sums(b.matrix())
    return [b.do.mix(x, other, b.number())]


def _product(b: _Block, x: Any) -> list[Any]:
    return [b.do.product(x, b.do.flip(b.weight) if b.chance(0.3) else b.weight)]


def _on_host(b: _Block, x: Any) -> list[Any]:
    return [b.do.on_host(x)]


def _update(b: _Block, x: Any) -> list[Any]:
    """The new rows may come from the base itself: from the same place, or from another."""
    do, y = b.do, x if b.chance(0.4) else b.matrix()
    start = do.least(b.number(), x.shape[0])
    count = do.least(do.least(b.number() + 1, y.shape[0]), x.shape[0] - start)
    first = do.least(start, y.shape[0] - count) if b.chance(0.3) else 0
    new = do.rows(y, first, count)
    if b.chance(0.6):
        new = do.mix(new, new, b.number())
    return [do.update(x, start, new, b.random.choice((1, 1, 2)))]


def _update_row(b: _Block, x: Any) -> list[Any]:
    """Its requirement and its check would fail in the branch that is not taken."""
    do, y, place = b.do, b.matrix(), b.do.bind_again(b.number())
    is_inside, is_checked = do.is_less(place, x.shape[0]), b.chance(0.5)

    def write() -> list[Any]:
        at = do.bind_again(place) if is_checked else place
        do.require_less(at, x.shape[0])
        row = do.mix(do.rows(x, at, 1), do.column_sums(y), 1)
        return [do.update(x, at, do.check(row, is_inside) if is_checked else row, 1)]

    return list(do.cond(is_inside, write, lambda: [x]))


def _scatter(b: _Block, x: Any) -> list[Any]:
    do, y, adds = b.do, x if b.chance(0.3) else b.matrix(), b.chance(0.5)

    def write() -> list[Any]:
        return [do.scatter(x, do.places(y, x.shape[0]), do.flip(y), adds)]

    return list(do.cond(do.is_less(0, x.shape[0]), write, lambda: [x]))


def _gather(b: _Block, x: Any) -> list[Any]:
    do, y = b.do, b.matrix()

    def read() -> list[Any]:
        return [do.gather(x, do.places(y, x.shape[0]))]

    return list(do.cond(do.is_less(0, x.shape[0]), read, lambda: [y]))


def _window(b: _Block, x: Any) -> list[Any]:
    start = b.do.least(b.number(), x.shape[0])
    rest = x.shape[0] - start
    return [b.do.rows(x, start, rest if b.chance(0.5) else b.do.least(b.number() + 1, rest))]


def _append(b: _Block, x: Any) -> list[Any]:
    y = b.matrix()
    return [b.do.join(x, b.do.rows(y, 0, b.do.least(y.shape[0], _MOST_ADDED)))]


def _size(b: _Block, x: Any) -> list[Any]:
    b.numbers.append(b.do.size(x, b.random.randint(2, 6)))
    return [b.do.repeat(b.do.column_sums(b.matrix()), b.numbers[-1] + b.random.randint(0, 1))]


def _branch(b: _Block, x: Any) -> list[Any]:
    flag = b.do.is_uneven(b.matrix(), 2) if b.chance(0.6) else b.do.is_less(1, b.number())
    models = [x, b.matrix()][: b.random.randint(1, 2)]
    keeps_shape = [b.chance(0.5) for _ in models]

    def arm(new_body: Callable[[], _Block]) -> Callable[[], list[Any]]:
        def run() -> list[Any]:
            body = new_body()
            body.grow(body.random.randint(0, 2))
            pairs = zip(models, keeps_shape, strict=True)
            return [body.shaped_like(model) if keeps else body.matrix() for model, keeps in pairs]

        return run

    return list(b.do.cond(flag, arm(b.bodies()), arm(b.bodies())))


def _loop(b: _Block, x: Any) -> list[Any]:
    """It is counted, tested or both. Its values keep their shapes, change them or trade places."""
    do, tested, stacks = b.do, b.chance(0.4), b.chance(0.4)
    initial = [x, b.matrix(), b.matrix()][: b.random.randint(1, 3)]
    counts = (b.random.randint(0, _MOST_TRIPS), _MOST_TRIPS - 1, b.number() + 1, x.shape[0])
    trips = None if tested and b.chance(0.5) else do.least(b.random.choice(counts), _MOST_TRIPS)
    height, new_body = do.least(b.number(), _MOST_ADDED), b.bodies()

    def step(counter: Any, *given: Any) -> list[Any]:
        body, carried = new_body(), given[1:] if tested else given
        body.numbers.append(counter)
        body.keep(carried)
        body.grow(body.random.randint(1, 2))
        following = [body.shaped_like(y) if body.chance(0.7) else body.matrix() for y in carried]
        if body.chance(0.25):
            following.reverse()
        if stacks:
            rows = do.column_sums(body.matrix())
            if body.chance(0.4):
                rows = do.repeat(rows, do.bind_again(height) if body.chance(0.5) else height)
            following.append(rows)
        if tested:
            has_room = do.is_less(counter + 1, _MOST_TRIPS)
            following.insert(0, do.both(has_room, do.is_uneven(body.matrix(), 5)))
        return following

    if tested:
        initial.insert(0, do.is_uneven(x, 5))
    results: list[Any] = do.loop(step, initial, trips, tested=tested, stacks=stacks)
    return results[1:] if tested else results


_SAME_SHAPE = (_mix, _mix, _product, _update, _update, _update, _update_row, _scatter)
_ANY_SHAPE = (_gather, _window, _append, _size, _size)
