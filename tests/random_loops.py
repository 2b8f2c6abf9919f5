"""Draw nests of counted loops that read and write a few arrays at overlapping places."""

import functools
import random

import numpy as np

from treadle import ops
from treadle.ir import (
    DType,
    Graph,
    Input,
    Op,
    Size,
    TensorType,
    at_least,
    below,
    maximum,
    require,
    staged,
)

SIDE = 9
SHAPES = {"a": (SIDE, SIDE), "b": (SIDE, SIDE), "v": (SIDE,), "s": (), "t": ()}
READ_ONLY = {"x": (SIDE, SIDE), "y": (SIDE,)}


def arguments(seed, trips):
    """Small whole numbers, so that no order of the operations rounds."""
    draw = np.random.default_rng(seed)
    arrays = [draw.integers(-3, 4, shape) * 1.0 for shape in (SHAPES | READ_ONLY).values()]
    return [*map(np.asarray, arrays), draw.integers(-SIDE, SIDE, SIDE), np.zeros((trips, 0))]


def program(seed):
    """A staged graph. The length of its last input is a size, which some loops count to."""
    n = Size("n")
    shapes = SHAPES | READ_ONLY
    state = {name: Input(TensorType(DType.FLOAT64, s)).output() for name, s in shapes.items()}
    state["k"] = Input(TensorType(DType.INT64, (SIDE,))).output()
    inputs = (*state.values(), Input(TensorType(DType.FLOAT64, (n, 0))).output())
    state["token"] = ops.constant(True)
    _Writer(random.Random(seed), n).loop(state, [], 0)
    return staged(Graph(inputs, tuple(state[name] for name in _CARRIED), (n,)))


_CARRIED = (*SHAPES, "token")


class _Writer:
    def __init__(self, draw, n):
        self._draw, self._n, self._written = draw, n, draw.sample([*SHAPES], 2)
        self._is_product = self._chance(0.25)

    def _chance(self, share):
        return self._draw.random() < share

    def loop(self, state, counters, depth):
        choices = [0, 1, 4, 5, 5, 6, 6, self._n, self._n]
        start = self._draw.choice([0, 0, 1, 2])
        trips = self._draw.choice(choices)
        if counters and self._chance(0.3):
            outer = self._draw.choice(counters)
            start, trips = (0, outer + 1) if self._chance(0.5) else (outer + 1, 7 - outer)
        step = self._draw.choice([1, 1, 1, 1, -1, -1, 2] if trips in (0, 1, 4) else [1, 1, -1])
        first = start + trips - 1 if step < 0 else start

        def trip(counter, *carried):
            inner = state | dict(zip(_CARRIED, carried, strict=True))
            self._block(inner, [*counters, first + step * counter], depth + 1)
            return [inner[name] for name in _CARRIED]

        results = ops.loop(trip, [state[name] for name in _CARRIED], trips=trips)
        state.update(zip(_CARRIED, results, strict=True))

    def _block(self, state, counters, depth):
        if self._is_product:
            self._product(state, counters, depth)
            return
        for _ in range(self._draw.choice([1, 1, 1, 2, 2, 3])):
            if depth < 3 and self._chance(0.35):
                self.loop(state, counters, depth)
            elif depth < 4 and self._chance(0.2):
                self._branch(state, counters, depth)
            elif self._chance(0.05):
                holds = ops.less(self._expression(state, counters, ()), self._draw.choice([3, 99]))
                state["token"] = ops.check(state["token"], holds, "it is too great")
            else:
                self._assign(state, counters)

    def _product(self, state, counters, depth):
        """A perfect nest around a sum of products, with the counters in any order."""
        if depth < 3 or (depth < 4 and self._chance(0.2)):
            self.loop(state, counters, depth)
            return
        row, column, *steps = self._draw.sample(counters, len(counters))

        def element(name, *indices):
            indices = self._draw.sample(indices, len(indices))
            for index in indices:
                require(at_least(index, 0) + below(index, SIDE), "out of range", error=IndexError)
            return ops.view(state[name], (), lambda _: indices), indices

        total, place = element("a", row, column)
        for _ in range(self._draw.choice([1, 1, 2])):
            factors = [element("x", row, steps[0])[0], element("b", steps[-1], column)[0]]
            if self._chance(0.5):
                factors.append(element("y", self._draw.choice(counters))[0])
            term = functools.reduce(ops.multiply, self._draw.sample(factors, len(factors)))
            total = ops.elementwise(self._draw.choice([Op.ADD, Op.SUB]), total, term)
        state["a"] = ops.update(state["a"], total, lambda _: place)

    def _branch(self, state, counters, depth):
        if self._chance(0.5):
            sides = [ops.size_value(self._index(counters)) for _ in range(2)]
        else:
            sides = [self._expression(state, counters, (), 1) for _ in range(2)]
        flag = ops.elementwise(self._draw.choice([Op.LT, Op.LE, Op.NE]), *sides)

        def side(is_empty):
            inner = dict(state)
            if not is_empty:
                self._block(inner, counters, depth + 1)
            return [inner[name] for name in _CARRIED]

        results = ops.cond(flag, lambda: side(False), lambda: side(self._chance(0.6)))
        state.update(zip(_CARRIED, results, strict=True))

    def _index(self, counters):
        kind, counter = self._draw.random(), self._draw.choice([*counters, counters[-1]])
        if kind < 0.7:
            return counter
        if kind < 0.8:
            return counter + self._draw.choice([-1, 1])
        if kind < 0.85:
            return (counter + self._draw.choice(counters)) % SIDE
        return self._draw.randrange(SIDE)

    def _place(self, shape, counters, part):
        """Where a part of this shape lies. Its bounds are required, and negative indices wrap."""
        indices = [self._index(counters) for _ in shape]
        if len(shape) == 2 and len(counters) > 1 and self._chance(0.6):
            indices = self._draw.sample(counters, 2)
        sliced = self._draw.randrange(len(shape)) if part else None
        for axis, index in enumerate(indices):
            if axis == sliced:
                index = self._draw.choice([0, 0, SIDE - part[0], maximum(index - 3, 0)])
            elif self._chance(0.3):
                index = ops.take_one(ops.arange(SIDE), 0, index).node.indices[0]
            end = index + part[0] - 1 if axis == sliced else index
            require(at_least(index, 0) + below(end, SIDE), "out of range", error=IndexError)
            indices[axis] = index
        return lambda axes: [i + axes[0] if k == sliced else i for k, i in enumerate(indices)]

    def _extent(self, counters):
        return self._draw.choice([3, 3, 4, maximum(counters[-1], 0), maximum(7 - counters[0], 0)])

    def _expression(self, state, counters, part, depth=2):
        kind = self._draw.random()
        if depth and kind < 0.4:
            op = self._draw.choice([Op.ADD, Op.SUB, Op.MUL, Op.MUL, Op.MAX])
            parts = [part, part if self._chance(0.7) else ()]
            return ops.elementwise(
                op, *(self._expression(state, counters, p, depth - 1) for p in parts)
            )
        if depth and not part and kind < 0.5:
            terms = self._expression(state, counters, (self._extent(counters),), depth)
            return ops.reduce(ops.Fold(Op.ADD), terms, [0])
        if not part and kind > 0.92:
            place = ops.view(state["k"], (), self._place((SIDE,), counters, ()))
            row = ops.view(state["x"], (SIDE,), self._row(counters))
            return ops.take_points(self._draw.choice([row, state["y"], state["v"]]), [place])
        names = [name for name, shape in (SHAPES | READ_ONLY).items() if shape or not part]
        name = self._draw.choice(names + ["x", "x", "y"] * 2)
        return ops.view(state[name], part, self._place(state[name].shape, counters, part))

    def _row(self, counters):
        locate = self._place((SIDE,), counters, ())
        return lambda axes: [*locate(()), axes[0]]

    def _assign(self, state, counters):
        array = state[name := self._draw.choice(self._written)]
        part = (self._extent(counters),) if array.shape and self._chance(0.25) else ()
        locate = self._place(array.shape, counters, part)
        value, old = self._expression(state, counters, part), ops.view(array, part, locate)
        kind = self._draw.random()
        if kind < 0.45:
            value = ops.elementwise(self._draw.choice([Op.ADD, Op.ADD, Op.SUB, Op.MIN]), old, value)
        elif kind < 0.55:
            value = ops.where(ops.less(old, value), value, old)
        state[name] = ops.update(array, value, locate) if array.shape else value
