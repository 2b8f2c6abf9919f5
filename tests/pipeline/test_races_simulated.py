"""The race checker never accepts a random kernel in which a simulation finds a race."""

import collections
import itertools
import random

import attrs
import pytest

from treadle.ir import (
    Access,
    AtomicAdd,
    Barrier,
    Buffer,
    DType,
    For,
    Holds,
    If,
    Kernel,
    Let,
    Literal,
    Load,
    Size,
    Space,
    Store,
    Temp,
    Var,
    accesses,
    evaluate_index,
    format_kernel,
    map_statements,
    minimum,
)
from treadle.ir._indices._addressing import evaluate_mask
from treadle.ir._verify import verify_kernel
from treadle.pipeline._races._checker import find_race
from treadle.pipeline._races._witness import Enumerator
from treadle.plugins.barrier._insert import InsertBarriers

INT = DType.INT32
ONE = Literal(1, INT)
n = Size("n")


def points(axes, values):
    for point in itertools.product(*(range(evaluate_index(v.extent, values)) for v in axes)):
        yield values | dict(zip(axes, point, strict=True))


def trace(block, values, place=()):
    """What one thread does: (kind, buffer, offset) for an access, and its place for a barrier."""
    for position, statement in enumerate(block):
        for access, writes in accesses(statement):
            for point in points([access.lane] if access.lane else [], values):
                if evaluate_mask(access.mask, point):
                    kind = type(statement) if writes else Load
                    yield kind, access.buffer, evaluate_index(access.offset, point)
        match statement:
            case Barrier():
                yield Barrier, None, (*place, position)
            case If(Holds(mask), body, otherwise):
                taken = bool(evaluate_mask(mask, values))
                yield from trace(body if taken else otherwise, values, (*place, position, taken))
            case For(var, body, _, stop):
                for point in points([var], values):
                    if stop is None or point[var] < evaluate_index(stop, values):
                        yield from trace(body, point, (*place, position, point[var]))


def simulation_races(kernel, sizes):
    touches = collections.defaultdict(set)
    for group, values in enumerate(points(kernel.groups, sizes)):
        passed = set()
        for thread, point in enumerate(points(kernel.threads, values)):
            barriers = []
            for kind, buffer, where in trace(kernel.body, point):
                if kind is Barrier:
                    barriers.append(where)
                else:
                    element = buffer, where, group if buffer.space is Space.LOCAL else None
                    touches[element].add((kind, group, thread, len(barriers)))
            passed.add(tuple(barriers))
        if len(passed) > 1:
            return True
    return any(
        (kind is Store or kind is not kind2) and (g != g2 or (t != t2 and phase == phase2))
        for found in touches.values()
        for (kind, g, t, phase), (kind2, g2, t2, phase2) in itertools.combinations(found, 2)
    )


class RandomKernel:
    """Accesses are mostly sound and alike, so that races are near misses."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.groups = tuple(Var(rng.choice([2, 3, n])) for _ in range(rng.choice([0, 1, 1])))
        self.threads = tuple(Var(rng.choice([2, 3, 4])) for _ in range(rng.choice([0, 1, 1, 2])))
        self.buffers = Buffer(INT, (n, n + 1)), Buffer(INT, (8, 4), Space.LOCAL)
        self.layout = rng.random()

    def build(self):
        body = self.block([], 2)
        return Kernel(self.buffers[:1], self.buffers[1:], self.groups, self.threads, body)

    def condition(self, loops):
        rng, axes = self.rng, (*self.groups, *self.threads, *loops, n)
        value = rng.choice(axes) * rng.choice([1, 1, 2]) + rng.choice([0, 0, rng.choice(axes)])
        value = rng.choice([value, value, value % 2, value // 2])
        return rng.choice([1, -1]) * (value - rng.choice([0, 0, 1, 2, n]))

    def access(self, loops, lane):
        rng = self.rng
        layout = random.Random(self.layout if rng.random() < 0.8 else rng.random())
        buffer = rng.choice(self.buffers)
        axes = [*self.threads, *(self.groups if buffer.space is Space.GLOBAL else ())]
        layout.shuffle(axes)
        if axes and layout.random() < 0.3:
            whole, divisor = axes.pop() + layout.choice([0, 0, 1]), layout.choice([2, 3, n])
            digits = [(whole % divisor, divisor), (whole // divisor, 2)]
        else:
            digits = []
        digits += [(var, var.extent) for var in axes]
        digits.append((rng.choice([0, 1, *loops, *([lane] if lane else [])]), 2))
        layout.shuffle(digits)
        offset, mask = 0, []
        for digit, radix in digits:
            if layout.random() < 0.3:
                radix = layout.choice([1, 2, n, n + 1])
                mask += [radix - 1 - digit + (rng.random() < 0.1)] * (rng.random() < 0.9)
            if rng.random() < 0.15:
                digit = rng.choice([0, digit + 1, radix - 1 - digit, digit // 2, minimum(digit, 1)])
            offset = offset * radix + digit
        if rng.random() < 0.2:
            mask.append(self.condition(loops))
        width = buffer.shape[1]
        indices = rng.choice([(0, offset), (offset // width, offset % width)])
        return Access(buffer, indices, tuple(mask), lane)

    def block(self, loops, depth):
        return tuple(self.statement(loops, depth) for _ in range(self.rng.randint(1, 3)))

    def statement(self, loops, depth):
        rng = self.rng
        match rng.choice(
            ["store", "store", "load", "add", "barrier", *["for", "if"] * (depth > 0)]
        ):
            case "store":
                return Store(self.access(loops, rng.choice([None, None, Var(2)])), ONE)
            case "load":
                return Let(Temp(INT), Load(self.access(loops, None)))
            case "add":
                return AtomicAdd(self.access(loops, None), ONE)
            case "for":
                var = Var(rng.choice([2, 2, 3, n - 1]))
                stop = rng.choice([None, None, self.condition(loops)])
                return For(var, self.block([*loops, var], depth - 1), stop=stop)
            case "if":
                mask = tuple(self.condition(loops) for _ in range(rng.choice([1, 1, 2])))
                otherwise = self.block(loops, depth - 1) if rng.random() < 0.5 else ()
                return If(Holds(mask), self.block(loops, depth - 1), otherwise)
        return Barrier()


@pytest.mark.parametrize("enumerates", [True, False], ids=["whole", "symbolic"])
@pytest.mark.slow
def test_no_accepted_kernel_races(enumerates, monkeypatch):
    monkeypatch.setattr(Enumerator, "witness", lambda *_: None)  # it only words the refusal
    if not enumerates:
        monkeypatch.setattr(Enumerator, "rules_out", lambda *_: False)
    verdicts = collections.Counter()
    for seed in range(200):
        kernel = RandomKernel(2 * seed + enumerates).build()
        verify_kernel(kernel)
        accepted = find_race(kernel) is None
        races = any(simulation_races(kernel, {n: size}) for size in (1, 2, 3))
        assert not (accepted and races), format_kernel(kernel)
        verdicts[accepted, races] += 1
    assert verdicts[False, True] > 40
    assert verdicts[True, False] > 5 * verdicts[False, False]


@pytest.mark.slow
def test_the_barriers_pass_leaves_only_races_that_no_barrier_fixes(monkeypatch):
    monkeypatch.setattr(Enumerator, "witness", lambda *_: None)
    repaired = 0
    for seed in range(150):
        kernel = RandomKernel(seed).build()
        body = map_statements(kernel.body, lambda s: () if isinstance(s, Barrier) else (s,))
        bare = attrs.evolve(kernel, body=body)
        race = find_race(InsertBarriers().run(bare, None))
        assert race is None or not race.fixable, format_kernel(bare)
        repaired += race is None and find_race(bare) is not None
    assert repaired > 5
