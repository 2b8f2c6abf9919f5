"""Seeded random kernels. They are written with no barriers, and most need some.

A group takes a row, and each thread carries one value through a few phases. Values are small
whole numbers whatever their dtype, so sums are exact in any order.
"""

import random
from collections.abc import Callable

import numpy as np

from treadle.ir import (
    SUBGROUP,
    Access,
    Assign,
    BindIndex,
    Buffer,
    DType,
    Expr,
    Failure,
    Graph,
    Index,
    Input,
    KernelBuilder,
    KernelCall,
    Let,
    Literal,
    Load,
    LoopKind,
    Op,
    Shuffle,
    Size,
    Stop,
    StopIfFailed,
    Temp,
    TensorType,
    Var,
    apply,
    below,
    ceil_div,
)
from treadle.testing._sample import Sample

_MODULUS = 61


def random_kernel(seed: int) -> Sample:
    """A graph of one `KernelCall`, with its inputs, the same in every process."""
    rng = random.Random(f"kernel {seed}")
    dtype = rng.choice((DType.FLOAT32, DType.FLOAT32, DType.INT32))
    extents = rng.choice((1, 2, 5)), rng.choice((1, 7, 64, 100, 131))
    shape = tuple(Size() if rng.random() < 0.25 else extent for extent in extents)
    sizes = {size: n for size, n in zip(shape, extents, strict=True) if isinstance(size, Size)}
    writer = _Writer(rng, Buffer(dtype, shape, label="x"))
    results = writer.write()
    x = Input(TensorType(dtype, shape), label="x").output()
    call = KernelCall(writer.k.finish(), (writer.x,), results, (x,))
    data = np.random.default_rng(rng.getrandbits(64)).integers(-30, 31, extents)
    return Sample(
        Graph((x,), call.outputs, tuple(sizes)), [data.astype(dtype.numpy)], (*sizes.values(),)
    )


class _Writer:
    """Phases share their local buffers, which makes hazards between one phase and the next."""

    def __init__(self, rng: random.Random, x: Buffer) -> None:
        self.rng, self.x, self.k = rng, x, KernelBuilder("random")
        k, self.length = self.k, x.shape[1]
        axes = rng.choice(((8,), (32,), (48,), (64,), (4, 16)))
        self.row, self.t, self.width = k.group(x.shape[0]), k.thread(axes[0]), axes[0]
        for extent in axes[1:]:
            self.t, self.width = self.t * extent + k.thread(extent), self.width * extent
        self.tile, self.total = k.local(x.dtype, [self.width], "tile"), k.local(x.dtype, [1], "sum")

    def write(self) -> tuple[Buffer, ...]:
        k, x, rng = self.k, self.x, self.rng
        phases = [self.exchange, self.rounds, self.total_up, self.accumulate, self.branch]
        phases += [self.lanes, self.look_up]
        if self.width % SUBGROUP == 0:
            phases.append(self.shuffle)
        value = self.element(self.t)
        chosen = rng.choices(phases, k=rng.randint(2, 4))
        if rng.random() < 0.3:
            chosen.append(self.uniform_while)
        elif rng.random() < 0.2:  # threads that may stop can have no barrier
            chosen = [self.accumulate, self.divergent_while, self.branch]
        for phase in chosen:
            value = self.wrapped(phase(self.wrapped(self.mixed(value, self.t + 1))))
        y = k.output(x.dtype, [x.shape[0], self.width - rng.choice((0, 3))])
        k.store(Access(y, (self.row, self.t), below(self.t, y.shape[1])), value)
        if rng.random() < 0.6:
            return (y,)
        bins = k.output(x.dtype, [4], "bins")
        k.atomic_add(bins[k.index(apply(Op.AND, value.cast(DType.INT32), 3), 4)], value)
        return y, bins

    def element(self, column: Index) -> Expr:
        return self.k.load(Access(self.x, (self.row, column), below(column, self.length)))

    def mixed(self, value: Expr, other: Expr | Index) -> Expr:
        return apply(self.rng.choice((Op.ADD, Op.SUB)), value * self.rng.choice((2, 3)), other)

    def wrapped(self, value: Expr) -> Expr:
        return self.k.let(apply(Op.FLOOR_MOD, value, _MODULUS))

    def variable(self, value: Expr) -> Temp:
        self.k.emit(Let(temp := Temp(value.dtype), value))
        return temp

    def exchange(self, value: Expr) -> Expr:
        t, width = self.t, self.width
        self.k.store(self.tile[t], value)
        other = self.rng.choice((width - 1 - t, (t + 5) % width, t // 2, t))
        if other == t // 2:  # the check is then the first to read, so a barrier must precede it
            self.k.check(Load(self.tile[other]) < _MODULUS, "a remainder is too large")
        return self.mixed(value, self.k.load(self.tile[other]))

    def rounds(self, value: Expr) -> Expr:
        """Exchanges in a loop, which may not run at all."""
        carried = self.variable(value)
        with self.k.loop(self.rng.choice((2, 3, self.length // 50))):
            self.k.emit(Assign(carried, self.wrapped(self.exchange(carried))))
        return carried

    def repeat(self, value: Expr, trips: Expr, step: Callable[[Expr], Expr]) -> Expr:
        """Apply `step` in a while loop. The data decides how often, and it may be never.

        A second counter, which uses other ops, ends the loop if a faulty pass spoils the first.
        """
        carried, left = self.variable(value), self.variable(apply(Op.FLOOR_MOD, trips, 4))
        going, bits = self.variable(left > 0), self.variable(Literal(15, DType.INT32))
        with self.k.loop_while(going):
            self.k.emit(Assign(carried, self.wrapped(step(carried))))
            self.k.emit(Assign(left, left - 1), Assign(bits, apply(Op.SHR, bits, 1)))
            self.k.emit(Assign(going, (left > 0) & apply(Op.NE, bits, 0)))
        return carried

    def uniform_while(self, value: Expr) -> Expr:
        return self.repeat(value, self.element(0), self.exchange)

    def divergent_while(self, value: Expr) -> Expr:
        def step(carried: Expr) -> Expr:
            column, failure = Var(_MODULUS), Failure("a remainder is too large")
            self.k.emit(BindIndex(column, carried.cast(DType.INT64), failure), StopIfFailed())
            with self.k.when(carried < 0):
                self.k.emit(Stop())
            return self.mixed(carried, self.element(column))

        return self.repeat(value, value, step)

    def total_up(self, value: Expr) -> Expr:
        with self.k.when(below(self.t, 1)):
            self.k.store(self.total[0], 0)
        self.k.atomic_add(self.total[0], value)
        return self.mixed(value, self.k.load(self.total[0]))

    def accumulate(self, value: Expr) -> Expr:
        """A sum in private memory. Threads may leave its loop at different times."""
        k, total = self.k, self.k.private(self.x.dtype, [1], "partial")
        unrolled = isinstance(self.length, int) and self.rng.random() < 0.5
        stop = self.t % 3 if not unrolled and self.rng.random() < 0.5 else None
        k.store(total[0], value)
        kind = LoopKind.UNROLL if unrolled else LoopKind.SERIAL
        with k.loop(ceil_div(self.length, self.width), kind, stop) as step:
            k.store(total[0], k.load(total[0]) + self.element(step * self.width + self.t))
        return k.load(total[0])

    def branch(self, value: Expr) -> Expr:
        chosen = self.variable(value)
        with self.k.when(self.rng.choice((value < _MODULUS // 2, below(self.t, 5)))):
            self.k.emit(Assign(chosen, self.mixed(value, self.element(self.t // 2))))
        return chosen

    def lanes(self, value: Expr) -> Expr:
        """A loop that may become one vector, with a ragged end."""
        k, row = self.k, self.k.private(self.x.dtype, [4], "lanes")
        with k.loop(4, LoopKind.VECTOR) as lane:
            k.store(row[lane], self.mixed(value, self.element(self.t * 4 + lane)))
        return k.load(row[0]) + k.load(row[1]) * 2 + k.load(row[2]) * 3 - k.load(row[3])

    def look_up(self, value: Expr) -> Expr:
        self.k.store(self.tile[self.t], value)
        place = apply(Op.FLOOR_MOD, value.cast(DType.INT32), 2 * self.width) - self.width
        return self.mixed(value, self.k.load(self.tile[self.k.index(place, self.width)]))

    def shuffle(self, value: Expr) -> Expr:
        return self.mixed(value, self.k.let(Shuffle(value, self.rng.choice((1, 4, 16)))))
