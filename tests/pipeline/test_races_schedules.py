"""The race checker proves the stores that schedules make from splits, merges and unrolling."""

import itertools
import random

import pytest
from pipeline.test_races_simulated import simulation_races

from treadle.ir import (
    Access,
    Buffer,
    DType,
    For,
    Holds,
    Kernel,
    Literal,
    Size,
    Store,
    Var,
    below,
    branch,
    ceil_div,
    evaluate_index,
    flatten,
    instantiate,
    minimum,
    product,
    simplify_mask,
    statements,
    unflatten,
)
from treadle.ir._verify import verify_kernel
from treadle.pipeline._races._checker import find_race

ONE = Literal(1, DType.INT32)
n, m, k = Size("n"), Size("m"), Size("k")
EXTENTS = (1, 3, 4, 6, 20, 64, 100, 1000, 70001, n, m, k, n + 1, 2 * m, k - 2)


class Plan:
    """Splits axes among groups, threads, loops, unrolled loops and lanes."""

    def __init__(self):
        self.vars = {role: [] for role in ("group", "thread", "loop", "unroll", "lane")}
        self.guards = ()

    def axis(self, role, extent):
        if extent == 1:
            return 0
        self.vars[role].append(Var(extent))
        return self.vars[role][-1]

    def split(self, extent, *inner, outer="group"):
        """An index in `range(extent)`, from an outer axis and the (role, extent) pairs inside."""
        index = self.axis(outer, ceil_div(extent, product(size for _, size in inner)))
        for role, size in inner:
            index = index * size + self.axis(role, size)
        self.guards += below(index, extent)
        return index

    def kernel(self, shape, indices, merged=()):
        """Each role in `merged` becomes one variable."""
        out = Buffer(DType.INT32, tuple(shape), label="out")
        lane = next(iter(self.vars["lane"]), None)
        body = (Store(Access(out, tuple(indices), self.guards, lane), ONE),)
        if lane is not None:
            whole = Holds(simplify_mask(self.guards, {lane: lane.extent - 1}))
            body = branch(whole, (Store(Access(out, tuple(indices), (), lane), ONE),), body)
        for role in (role for role in merged if len(self.vars[role]) > 1):
            axes, extents = self.vars[role], [var.extent for var in self.vars[role]]
            self.vars[role] = [whole := Var(product(extents))]
            body = instantiate(body, dict(zip(axes, unflatten(whole, extents), strict=True)))
        for var in self.vars["unroll"]:
            copies = (instantiate(body, {var: value}) for value in range(var.extent))
            body = tuple(itertools.chain(*copies))
        for var in self.vars["loop"]:
            body = (For(var, body),)
        kernel = Kernel((out,), (), tuple(self.vars["group"]), tuple(self.vars["thread"]), body)
        verify_kernel(kernel)
        return kernel


def random_split(rng, plan, extent, last):
    roles = rng.sample(["thread", "loop", "unroll"], rng.randint(0, 3))
    inner = [(role, rng.choice([2, 3, 4] if role == "unroll" else [2, 8, 16])) for role in roles]
    if last and rng.random() < 0.7:
        inner.append(("lane", rng.choice([4, 16])))
    return plan.split(extent, *inner, outer=rng.choice(["group", "group", "loop"]))


def separate_axes(rng, plan, a, b, c):
    return (a, b), (random_split(rng, plan, a, False), random_split(rng, plan, b, True))


def three_axes(rng, plan, a, b, c):
    rows, columns = random_split(rng, plan, b, False), random_split(rng, plan, c, True)
    return (a, b, c), (plan.split(a), rows, columns)


def groups_merged_then_flattened(rng, plan, a, b, c):
    counts = a, ceil_div(b, 4), ceil_div(c, 8)
    batch, row, column = unflatten(plan.axis("group", product(counts)), counts)
    row, column = 4 * row + plan.axis("unroll", 4), 8 * column + plan.axis("thread", 8)
    plan.guards = below(row, b) + below(column, c)
    return (a * b * c,), (flatten((batch, row, column), (a, b, c)),)


def all_merged(rng, plan, a, b, c):
    return (a, b, c), unflatten(random_split(rng, plan, a * b * c, True), (a, b, c))


def rows_merged(rng, plan, a, b, c):
    rows = unflatten(random_split(rng, plan, a * b, False), (a, b))
    return (a, b, c), (*rows, random_split(rng, plan, c, True))


def rows_merged_around_the_columns(rng, plan, a, b, c):
    outer, inner = unflatten(random_split(rng, plan, a * c, True), (a, c))
    return (a, b, c), (outer, random_split(rng, plan, b, False), inner)


def respelled(rng, plan, a, b, c):
    offset = flatten(*reversed(separate_axes(rng, plan, a, b * c, 1)))
    shape = rng.choice([(a, b, c), (a * b, c), (c, b, a), (a * b * c,)])
    return shape, unflatten(offset, shape)


FORMS = (
    separate_axes,
    three_axes,
    groups_merged_then_flattened,
    all_merged,
    rows_merged,
    rows_merged_around_the_columns,
    respelled,
)


def scheduled(form, seed, extents=EXTENTS, damaged=False):
    rng, plan = random.Random(seed), Plan()
    shape, indices = form(rng, plan, *rng.choices(extents, k=3))
    if damaged:
        plan.guards = tuple(g + rng.choice([0, 0, 1]) for g in plan.guards if rng.random() < 0.9)
        indices = [rng.choice([i] * 9 + [i + 1, i // 2, i % 2]) for i in indices]
    return plan.kernel(shape, indices, [role for role in ("group", "thread") if rng.random() < 0.4])


@pytest.mark.parametrize("form", FORMS)
def test_every_schedule_of_an_output_is_proved(form):
    races = {seed: find_race(scheduled(form, seed)) for seed in range(30)}
    assert {seed: race for seed, race in races.items() if race} == {}


@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_schedule_is_refused_if_it_races(form):
    kernels = (scheduled(form, seed, (2, 3, 5, n), damaged=True) for seed in range(40))
    small = [kernel for kernel in kernels if is_small(kernel)]
    racing = [kernel for kernel in small if simulation_races(kernel, {n: 3})]
    assert racing
    assert all(map(find_race, racing))


def is_small(kernel):
    body = list(statements(kernel.body))
    loops = [statement.var for statement in body if isinstance(statement, For)]
    runs = product(var.extent for var in (*kernel.groups, *kernel.threads, *loops))
    return evaluate_index(runs, {n: 3}) * len(body) <= 100


@pytest.mark.parametrize("columns", [1001, n, n + 1])
def test_a_register_tile_is_proved_only_with_its_guard(columns):
    def tile(guarded):
        plan = Plan()
        row = plan.split(m, ("thread", 8), ("unroll", 2))
        column = plan.split(columns, ("unroll", 2), ("thread", 8), ("lane", 4))
        plan.guards = plan.guards[: 1 + guarded]
        return plan.kernel((m, columns), (row, column))

    assert find_race(tile(guarded=True)) is None
    assert not find_race(tile(guarded=False)).fixable


@pytest.mark.parametrize("columns", [5000, n])
def test_the_stop_of_a_loop_is_a_guard(columns):
    out = Buffer(DType.INT32, (m, columns))
    row, chunk, j, lane = Var(m), Var(ceil_div(columns, 1024)), Var(64), Var(16)
    store = Store(Access(out, (row, 1024 * chunk + 16 * j + lane), (), lane), ONE)

    def race_with(stop):
        return find_race(Kernel((out,), (), (row, chunk), (), (For(j, (store,), stop=stop),)))

    left = columns - 1024 * chunk
    assert race_with(left // 16) is None
    assert race_with(minimum(left, 1024) // 16) is None
    assert race_with(ceil_div(left, 16)) is not None


def test_parts_of_a_concatenation_are_apart():
    row, left, right = Var(k), Var(ceil_div(n, 8)), Var(ceil_div(m, 8))
    out, t = Buffer(DType.INT32, (k, n + m)), Var(8)

    def race_with(start):
        first = Store(Access(out, (row, 8 * left + t), below(8 * left + t, n)), ONE)
        second = Store(Access(out, (row, start + 8 * right + t), below(8 * right + t, m)), ONE)
        body = For(left, (first,)), For(right, (second,))
        return find_race(Kernel((out,), (), (row,), (t,), body))

    assert race_with(n) is None
    assert race_with(n - 1) is not None


def test_a_reversed_axis_is_proved():
    plan = Plan()
    row, column = plan.split(m, ("thread", 4)), plan.split(n, ("unroll", 2), ("thread", 32))
    assert find_race(plan.kernel((m, n), (m - 1 - row, n - 1 - column))) is None
