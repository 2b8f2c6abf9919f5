"""The barrier contract, as a pipeline keeps it: insertion, refusal and blame."""

import itertools

import attrs
import numpy as np
import pytest
from by_hand import Written
from corpus import mirrored, programs, reverse_each_row, row_sums, two_sums
from targets import Target, normal

import treadle
from treadle import RaceError
from treadle.ir import (
    Assign,
    Barrier,
    DType,
    Hazard,
    Literal,
    Load,
    Size,
    Space,
    Store,
    instantiate,
    map_statements,
    statements,
    substitute,
)
from treadle.pipeline import KernelPass
from treadle.pipeline._races._checker import find_race

FLOAT = DType.FLOAT32
CPU = Target("cpu", "gpu-schedules")
PROGRAMS = [pytest.param(*program, id=name) for name, *program in programs()]


def jit(function, write=None, dynamic=False, **pipeline):
    pipeline |= {"schedulers": [Written(write)]} if write else {}
    return treadle.jit(function, **CPU.options(**pipeline), dynamic=dynamic)


def barriers(kernel):
    return [s for s in statements(kernel.body) if isinstance(s, Barrier)]


def hazards(compiled, *arguments):
    (kernel,) = compiled.lower(*arguments).kernels
    return [hazard for barrier in barriers(kernel.ir) for _, hazard in barrier.reasons]


def collide(kernel):
    """Make threads 2k and 2k + 1 store to the same local elements."""
    halved = {kernel.threads[-1]: kernel.threads[-1] // 2}

    def move(s):
        if not isinstance(s, Store) or s.access.buffer.space is not Space.LOCAL:
            return [s]
        indices = tuple(substitute(index, halved) for index in s.access.indices)
        return [Store(attrs.evolve(s.access, indices=indices), s.value)]

    return attrs.evolve(kernel, body=map_statements(kernel.body, move))


@attrs.frozen
class Change(KernelPass):
    name = "change"
    change: object

    def run(self, kernel, context):
        return self.change(kernel)


@pytest.mark.parametrize(("function", "arguments", "write"), PROGRAMS)
def test_schedulers_write_no_barrier_and_without_the_pass_the_race_is_named(
    function, arguments, write
):
    seen = []
    watch = {"pass": Change(lambda k: seen.append(k) or k), "after": "emulate-shuffles"}
    named = r"(?s)race on \w+ buffer.*by scheduler.*thread \d+ .*; thread \d+ .*lacks the 'barr"
    with pytest.raises(RaceError, match=named):
        jit(function, write, insert=[watch], remove=["barriers"]).lower(*arguments)
    assert not barriers(seen[-1])


@pytest.mark.parametrize(("function", "arguments", "write"), PROGRAMS)
def test_indices_that_collide_are_refused_with_every_barrier_in_place(function, arguments, write):
    for kernel in (k.ir for k in jit(function, write).lower(*arguments).kernels):
        assert all(barrier.reasons for barrier in barriers(kernel))
        stores = [s.access for s in statements(kernel.body) if isinstance(s, Store)]
        if any(a.buffer.space is Space.LOCAL and a.buffer.size > 1 for a in stores):
            assert "local buffer" in find_race(collide(kernel)).subject


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_collision_is_blamed_on_its_pass_on_either_side_of_the_barriers(side):
    with pytest.raises(RaceError, match="brought in by pass 'change'"):
        jit(row_sums, insert=[{"pass": Change(collide), side: "barriers"}]).lower(normal(3, 1024))


def test_storage_that_a_pass_reuses_gets_a_barrier_or_is_refused():
    def share(kernel):
        first, second = (b for b in kernel.allocations if b.space is Space.LOCAL)
        return attrs.evolve(kernel, body=instantiate(kernel.body, {}, {second: first}))

    arguments = np.ones((4, 1024), np.float32), np.full((4, 1024), 2, np.float32)
    early = jit(two_sums, insert=[{"pass": Change(share), "before": "barriers"}])
    assert Hazard.WRITE_AFTER_READ in hazards(early, *arguments)
    assert (early(*arguments) == -3069).all()
    with pytest.raises(RaceError, match="brought in by pass 'change'"):
        jit(two_sums, insert=[{"pass": Change(share), "after": "barriers"}])(*arguments)


@pytest.mark.parametrize("places", list(itertools.product([False, True], repeat=3)), ids=str)
def test_barriers_placed_by_hand_are_accepted_exactly_when_they_suffice(places):
    def write(b, x, y):
        t, tile = b.thread(64), b.local(FLOAT, (64,), "tile")
        with b.loop(x.shape[0]) as row:
            b.emit(*[Barrier()] * places[0])
            b.store(tile[t], Load(x[row, t]))
            b.emit(*[Barrier()] * places[1])
            b.store(y[row, t], Load(tile[63 - t]))
            b.emit(*[Barrier()] * places[2])

    x, compiled = normal(3, 64), jit(mirrored, write, remove=["barriers"])
    if places[1] and (places[0] or places[2]):
        np.testing.assert_array_equal(compiled(x), mirrored(x))
        assert hazards(jit(mirrored, write), x) == []
    else:
        with pytest.raises(RaceError, match="local buffer 'tile'"):
            compiled(x)


def in_one_statement(b, x, y):
    row, t, tile = b.group(x.shape[0]), b.thread(64), b.local(FLOAT, (64,))
    b.store(tile[t], Load(x[row, t]))
    b.store(tile[t], Load(tile[63 - t]))
    b.store(y[row, t], Load(tile[t]))


def after_a_condition(b, x, y):
    row, t, tile = b.group(x.shape[0]), b.thread(64), b.local(FLOAT, (64,))
    b.store(tile[t], 1)
    with b.when(Load(tile[0]) > 0):
        b.store(tile[63 - t], Load(x[row, t]))
    b.store(y[row, t], Load(tile[t]))


def under_a_uniform_variable(b, x, y):
    row, t, tile = b.group(x.shape[0]), b.thread(64), b.local(FLOAT, (64,))
    first = b.let(Load(x[row, 0]))
    b.emit(Assign(first, first * first + Literal(1, FLOAT)))
    with b.when(first > 0):
        b.store(tile[t], Load(x[row, t]))
        b.store(y[row, t], Load(tile[63 - t]))


def around_a_loop_that_may_not_run(b, x, y):
    row, t, tile = b.group(x.shape[0]), b.thread(64), b.local(FLOAT, (64,))
    other = b.local(FLOAT, (64,))
    b.store(tile[t], Load(x[row, t]))
    with b.loop(2, stop=row):
        b.store(other[t], 0)
        b.store(y[row, t], Load(other[63 - t]))
    b.store(y[row, t], Load(tile[63 - t]))


@pytest.mark.parametrize(
    "write",
    [in_one_statement, after_a_condition, under_a_uniform_variable, around_a_loop_that_may_not_run],
)
def test_a_hazard_that_barriers_can_fix_is_fixed(write):
    x = normal(3, 64)
    np.testing.assert_array_equal(jit(mirrored, write)(x), mirrored(x))


def test_a_symbolic_loop_gets_the_barriers_of_a_fixed_one():
    compiled, x = jit(mirrored, reverse_each_row, dynamic={"x": 0}), normal(3, 64)
    assert isinstance(compiled.lower(x).kernels[0].ir.parameters[0].shape[0], Size)
    assert hazards(compiled, x) == [Hazard.WRITE_AFTER_READ, Hazard.READ_AFTER_WRITE]


def test_a_barrier_cannot_go_in_a_loop_whose_bound_depends_on_the_thread():
    def write(b, x, y):
        t, tile = b.thread(64), b.local(FLOAT, (64,), "tile")
        with b.loop(3, stop=t + 1) as row:
            b.store(tile[t], Load(x[row, t]))
            b.store(y[row, t], Load(tile[63 - t]))

    with pytest.raises(RaceError, match=r"(?s)local buffer 'tile'.*no barrier can lie"):
        jit(mirrored, write)(normal(3, 64))
