"""The race checker accepts ordered kernels, and names the accesses of those that are not."""

import pytest

from treadle.ir import (
    Access,
    Assert,
    Assign,
    AtomicAdd,
    Barrier,
    BindIndex,
    Buffer,
    CheckIndex,
    DType,
    Failure,
    For,
    Holds,
    If,
    IndexValue,
    Kernel,
    Let,
    Literal,
    Load,
    Prefetch,
    Size,
    Space,
    Stop,
    StopIfFailed,
    Store,
    Temp,
    Var,
    While,
    accesses,
    statements,
)
from treadle.ir._verify import verify_kernel
from treadle.pipeline._races._checker import Race, find_race

INT = DType.INT32
ONE = Literal(1, INT)
BARRIER = Barrier()
n = Size("n")
g, t = Var(n), Var(64)
tile = Buffer(INT, (128,), Space.LOCAL, "tile")
out = Buffer(INT, (n, 64), label="out")
data = Buffer(INT, (64,), label="data")


def race_in(*body, groups=(g,), threads=(t,)):
    used = {access.buffer: None for s in statements(body) for access, _ in accesses(s)}
    parameters = tuple(buffer for buffer in used if buffer.space is Space.GLOBAL)
    allocations = tuple(buffer for buffer in used if buffer not in parameters)
    kernel = Kernel(parameters, allocations, groups, threads, body)
    verify_kernel(kernel)
    return find_race(kernel)


def write(access, *mask):
    return Store(Access(access.buffer, access.indices, mask), ONE)


def read(access):
    return Let(Temp(INT), Load(access))


def when(condition, *body, otherwise=()):
    return If(Holds((condition,)), body, otherwise)


def test_zero_then_atomic_add_needs_a_barrier():
    partial = Buffer(INT, (1,), Space.LOCAL, "partial")
    zero, add = write(partial[0], -t), AtomicAdd(partial[0], ONE)
    assert race_in(zero, add) == Race(
        "local buffer 'partial'",
        "thread 0 writes partial[0]; thread 63 adds to partial[0]; no barrier lies between them",
        fixable=True,
    )
    assert race_in(zero, BARRIER, add, add, BARRIER, read(partial[0])) is None
    assert "reads partial[0]" in race_in(zero, BARRIER, add, read(partial[0])).detail


@pytest.mark.parametrize(
    ("first", "second"), [(write, read), (read, write), (write, write)], ids=["raw", "war", "waw"]
)
def test_each_hazard_needs_a_barrier(first, second):
    assert race_in(first(tile[t]), second(tile[63 - t])).fixable
    assert race_in(first(tile[t]), BARRIER, second(tile[63 - t])) is None
    assert race_in(first(tile[t]), second(tile[t])) is None
    assert race_in(first(tile[t]), second(tile[127 - t])) is None


def test_a_barrier_orders_the_global_accesses_of_one_group():
    assert race_in(write(out[g, t]), read(out[g, 63 - t])).fixable
    assert race_in(write(out[g, t]), BARRIER, read(out[g, 63 - t])) is None


def test_a_hazard_crosses_the_back_edge():
    body = (write(tile[t]), BARRIER, read(tile[63 - t]))
    assert race_in(For(Var(3), body)).fixable
    assert race_in(For(Var(3), (For(Var(1), body),))).fixable
    assert race_in(For(Var(3), (*body, BARRIER))) is None
    assert race_in(For(Var(1), body)) is None


@pytest.mark.parametrize(
    "skippable",
    [For(Var(n), (BARRIER,)), For(Var(4), (BARRIER,), stop=g), when(n - 5, BARRIER)],
    ids=["extent", "stop", "branch"],
)
def test_a_barrier_that_may_be_skipped_orders_nothing(skippable):
    assert race_in(write(tile[t]), skippable, read(tile[0])).fixable


@pytest.mark.parametrize(
    "certain", [For(Var(n + 1), (BARRIER,)), when(n - 5, BARRIER, otherwise=(BARRIER,))]
)
def test_a_barrier_on_every_path_orders(certain):
    assert race_in(write(tile[t]), certain, read(tile[0])) is None


def test_threads_between_two_barriers_are_in_one_iteration():
    k = Var(8)
    assert race_in(For(k, (write(tile[t + k]),))).fixable
    assert race_in(For(k, (write(tile[t + k]), BARRIER))) is None
    assert race_in(For(k, (write(tile[0], t - k, k - t), BARRIER))) is None
    assert race_in(For(k, (write(tile[0], t - k, k - t),))).fixable


def test_the_arms_of_a_branch_meet_only_if_threads_can_take_both():
    def arms(condition):
        return If(condition, (write(tile[t]),), (write(tile[63 - t]),))

    k = Var(2)
    assert race_in(arms(Load(data[0]) < 0)) is None
    assert not race_in(arms(Load(data[t]) < 0)).fixable
    assert race_in(For(k, (arms(Load(data[k]) < 0),))).fixable
    assert race_in(For(k, (arms(Holds((g - 3,))),))) is None


def test_one_branch_that_occurs_twice_may_go_both_ways():
    flag = Temp(INT)
    twice = If(flag < 1, (write(tile[t]),), (write(tile[63 - t]),))
    assert race_in(Let(flag, Literal(0, INT)), twice, Assign(flag, ONE), twice).fixable


def divergent_barriers():
    flag, late, i = Temp(INT), Temp(INT), Var(4)
    private = Buffer(INT, (1,), Space.PRIVATE)
    guarded = If(flag < 1, (BARRIER,))
    start = Let(flag, ONE)
    yield (when(t - 1, BARRIER),)
    yield (when(t - 1, otherwise=(For(i, (BARRIER,)),)),)
    yield (For(i, (BARRIER,), stop=t),)
    yield Let(flag, IndexValue(t).cast(INT)), guarded
    yield Let(flag, Load(Access(data, (0,), (t - 1,)))), guarded
    yield start, when(t - 1, Assign(flag, flag - 1)), guarded
    yield start, For(i, (Assign(flag, flag - 1),), stop=t), guarded
    yield Store(private[0], Load(data[t])), Let(flag, Load(private[0])), guarded
    yield CheckIndex(i, Load(data[t])), when(i - 1, BARRIER)
    going = Temp(DType.BOOL)
    yield Let(going, Load(data[t]) < 1), While(going, (BARRIER, Assign(going, ONE < 1)))
    yield Let(going, ONE < 2), While(going, (BARRIER, Assign(going, Load(data[t]) < 1)))
    counting = While(going, (Assign(flag, flag - 1), Assign(going, ONE < 1)))
    yield start, Let(going, Load(data[t]) < 1), counting, guarded
    yield StopIfFailed(), BARRIER
    yield when(t - 1, Stop()), BARRIER
    yield BindIndex(i, Load(data[0]).cast(DType.INT64), Failure("too far")), BARRIER
    carried = guarded, Assign(flag, late), Assign(late, Load(data[t]))
    yield start, Let(late, ONE), For(i, carried)


@pytest.mark.parametrize("body", list(divergent_barriers()))
def test_a_barrier_that_some_threads_may_miss_is_refused(body):
    race = race_in(*body)
    assert (race.subject, race.fixable) == ("a barrier", False)
    assert race_in(*body, groups=(g, t), threads=()) is None


def test_a_barrier_may_depend_on_the_group_and_on_uniform_data():
    flag, i = Temp(INT), Var(4)
    assert race_in(Let(flag, Load(data[g])), If(flag < 1, (BARRIER,))) is None
    assert race_in(CheckIndex(i, Load(data[g])), For(Var(4), (BARRIER,), stop=i)) is None


def test_a_while_loop_needs_each_of_its_barriers():
    going = Temp(DType.BOOL)

    def race_of(*body, before=(), after=()):
        loop = While(going, (*body, Assign(going, Load(data[g]) < 1)))
        return race_in(Let(going, Load(data[0]) < 1), *before, loop, *after)

    own, other = write(tile[t]), read(tile[63 - t])
    assert race_of(own, BARRIER, other, BARRIER) is None
    assert race_of(own, other, BARRIER).fixable
    assert race_of(own, BARRIER, other).fixable
    assert race_of(BARRIER, before=[own], after=[other]).fixable  # it may not run at all
    assert race_of(If(Load(data[1]) < 1, (own,), (other,))).fixable  # another trip, another arm


def test_no_barrier_fixes_one_statement():
    assert race_in(write(tile[t // 2])) == Race(
        "local buffer 'tile'",
        "thread 0 writes tile[0]; thread 1 writes tile[0]; no barrier can lie between them",
        fixable=False,
    )
    assert not race_in(Store(tile[t], Load(tile[t + 1]))).fixable


def test_no_barrier_fixes_a_hazard_between_groups():
    assert race_in(write(out[g, t]), BARRIER, read(out[0, t])) == Race(
        "global buffer 'out'",
        "with n = 2, group 0 writes out[0, 0]; group 1 reads out[0, 0]; "
        "no barrier orders two groups",
        fixable=False,
    )
    assert not race_in(write(out[0, t])).fixable
    assert race_in(write(out[0, t], -g)) is None
    assert race_in(AtomicAdd(out[0, 0], ONE)) is None


def test_a_race_without_a_witness_is_given_in_symbols():
    race = race_in(write(out[g % 1000003, t]))
    assert race.detail == (
        "one group writes out[(group_0 % 1000003), thread_0]; "
        "another writes out[(group_0 % 1000003), thread_0]; "
        "these are not proved distinct; no barrier orders two groups"
    )


def test_an_index_may_overrun_its_dimension():
    narrow = Buffer(INT, (n, 60), label="narrow")
    assert race_in(write(narrow[g, t])) is not None
    assert race_in(write(narrow[g, t], 59 - t)) is None


def test_a_guard_may_pin_the_thread():
    assert race_in(write(out[g, 0], -t)) is None
    assert race_in(when(t - 1, otherwise=(write(out[g, 0]),))) is None
    assert race_in(write(out[g, 0], t - 5, 5 - t)) is None
    assert race_in(write(out[g, t // 32], -(t % 32))) is None
    assert race_in(write(out[g, t]), when(-t, read(out[g, 0]))) is None
    assert race_in(write(out[g, 0], 1 - t)) is not None
    assert race_in(write(out[g, 0], -t), write(out[g, 0], t - 63)) is not None


def test_an_index_from_data_may_be_anything():
    i = Var(64)
    bind = CheckIndex(i, Load(data[t]))
    assert not race_in(bind, write(out[g, i])).fixable
    assert race_in(bind, AtomicAdd(out[g, i], ONE)) is None
    assert race_in(bind, write(out[i, t]), groups=()) is None


def test_a_guard_can_pin_a_data_dependent_index():
    i = Var(64)
    bind = CheckIndex(i, Load(data[t]))
    assert race_in(bind, when(-i, write(tile[t + i]))) is None
    assert race_in(bind, write(tile[t + i])) is not None


def test_private_buffers_reads_and_prefetches_never_race():
    private = Buffer(INT, (1,), Space.PRIVATE)
    assert race_in(write(private[0]), read(data[0]), write(out[g, t]), Prefetch(out[0, 0])) is None


def test_a_lone_thread_never_races():
    assert race_in(write(data[0]), read(data[0]), groups=(), threads=()) is None
    assert race_in(write(tile[0]), read(tile[0]), write(out[g, 0]), threads=()) is None


@pytest.mark.parametrize("space", [Space.LOCAL, Space.GLOBAL])
def test_a_tree_reduction_needs_each_of_its_barriers(space):
    y, x = Var(4), Var(256)
    buffer = Buffer(INT, (4, 256) if space is Space.LOCAL else (4 * n, 256), space)
    row = y if space is Space.LOCAL else 4 * g + y
    body = [write(buffer[row, x]), BARRIER]
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        total = Load(buffer[row, x]) + Load(buffer[row, x + step])
        body += when(step - 1 - x, Store(buffer[row, x], total)), BARRIER
    body.append(read(buffer[row, 0]))
    assert race_in(*body, threads=(y, x)) is None
    for k in range(1, len(body), 2):
        assert race_in(*body[:k], *body[k + 1 :], threads=(y, x)).fixable


def test_a_thread_keeps_its_elements_across_loops():
    row = Buffer(INT, (n, n), label="row")
    j, k = Var((n + 63) // 64), Var((n + 63) // 64)
    fill = For(j, (write(row[g, 64 * j + t], n - 1 - 64 * j - t),))

    def use(column):
        return For(k, (when(n - 1 - column, read(row[g, column])),))

    assert race_in(fill, use(64 * k + t)) is None
    assert race_in(fill, use(64 * k + t + 1)).fixable


@pytest.mark.parametrize("width", [16, 24])
@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_tiled_matmul_needs_both_of_its_barriers(width, lanes, transposed):
    thread, lane, i, k = Var(256), Var(lanes), Var(128), Var(width)
    panel = Buffer(INT, (width, 129) if transposed else (128, width + 1), Space.LOCAL)
    order = -1 if transposed else 1
    fill = []
    for copy in range(128 * width // (256 * lanes)):
        flat = (copy * 256 + thread) * lanes + lane
        fill.append(Store(Access(panel, (flat // width, flat % width)[::order], (), lane), ONE))
    use = For(k, (For(i, (read(panel[(i, k)[::order]]),)),))

    def race_with(*body):
        return race_in(For(Var(n), body), threads=(thread,))

    assert race_with(*fill, BARRIER, use, BARRIER) is None
    assert race_with(*fill, use, BARRIER).fixable
    assert race_with(*fill, BARRIER, use).fixable


def test_what_an_assert_reads_must_be_ordered():
    check = Assert(Load(tile[63 - t]) < 9, Failure("too large"))
    assert race_in(write(tile[t]), check) is not None
    assert race_in(write(tile[t]), BARRIER, check) is None
