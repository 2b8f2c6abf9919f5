"""The outputs of one reduction cannot be scheduled apart (csarofeen/pytorch #1760)."""

import itertools

import numpy as np
import pytest
from targets import normal

import treadle
from treadle import ScheduleError, ops
from treadle.ir import Op, Store, accesses, statements
from treadle.schedule import (
    Bind,
    ComputeAt,
    Merge,
    Propagate,
    Reorder,
    RFactor,
    Split,
    StageValue,
    Unroll,
    Vectorize,
)

MEAN, VARIANCE, COUNT = SIBLINGS = "%2", "%3", "%4"


def moments(x, outputs=(0, 1, 2)):
    results = treadle.reduce(ops.Welford(), np.abs(x), axis=1)
    return tuple(results[k] for k in outputs)


def split_thrice(leader, kept):
    """The loops become i0, e, f, d, b. Axes 1 and 4 of those are e and b."""
    return [
        StageValue("copy", "%1"),
        Split(leader, "r0", 1, "a", "b"),
        Split(leader, "a", 2, "c", "d"),
        Split(leader, "c", 3, "e", "f"),
        RFactor(leader, kept, "partial"),
        Propagate(leader),
    ]


def assert_one_domain(schedule, siblings):
    """One stage has them all, and the lowered code stores them side by side at one index."""
    assert len({tuple(schedule.axes(name).items()) for name in siblings}) == 1
    for kernel in schedule.lower():
        blocks = [kernel.body, *(s.body for s in statements(kernel.body) if hasattr(s, "body"))]
        for block in blocks:
            stores = [s.access for s in block if isinstance(s, Store)]
            if staged := [access for access in stores if access.buffer.label == "staged"]:
                assert len({access.indices for access in staged}) == 1
                yield len(staged)


# A factored axis may mean one that the first stage keeps, or one that it reduces.
@pytest.mark.parametrize("kept", [("e", "b"), ("f", "d")])
def test_welford_split_thrice_and_factored(device, kept):
    compiled = device.jit(moments, dynamic=True).with_schedule(split_thrice(VARIANCE, kept))
    mean, variance, count = compiled(np.arange(24, dtype=np.float32).reshape(2, 12))
    np.testing.assert_allclose(mean, [5.5, 17.5], rtol=1e-6)
    np.testing.assert_allclose(variance, [143 / 12] * 2, rtol=1e-6)
    assert count.tolist() == [12, 12]
    for length in (1, 5, 13, 37):
        x = np.abs(normal(3, length))
        expected = x.mean(1, float), x.var(1, float), [length] * 3
        np.testing.assert_allclose(compiled(x), expected, atol=1e-6)


@pytest.mark.parametrize("leader", SIBLINGS)
@pytest.mark.parametrize(
    "outputs", [c for n in (1, 2, 3) for c in itertools.combinations(range(3), n)]
)
def test_whichever_sibling_leads_and_whichever_are_outputs(leader, outputs):
    compiled = treadle.jit(moments, dynamic=True, backend="reference:kernels")
    x = np.arange(26, dtype=np.float32).reshape(2, 13)
    schedule = compiled.schedule(x, outputs).apply(*split_thrice(leader, ["e", "b"]))
    assert list(schedule.axes("partial")) == list(schedule.axes("copy")) == [*"i0".split(), *"efdb"]
    assert list(schedule.axes(MEAN)) == ["i0", "e", "b"]
    assert sorted(assert_one_domain(schedule, SIBLINGS)) == [1, 3]  # the copy, and the siblings
    expected = np.array([[6, 19], [14, 14], [13, 13]])[list(outputs)]
    np.testing.assert_allclose(compiled.with_schedule(schedule)(x, outputs), expected, rtol=1e-6)


REDUCERS = [
    *(ops.Fold(op) for op in (Op.ADD, Op.MAX)),
    *(ops.ArgExtreme(Op.MIN), ops.Welford(), ops.LogSumExp()),
]


def random_step(rng, schedule, fresh):
    stage = str(rng.choice(schedule.stages))
    axes = [str(axis) for axis in rng.permutation(list(schedule.axes(stage)))] or ["none"]
    host = str(rng.choice(schedule.stages))
    depth = int(rng.integers(-1, len(schedule.axes(host))))
    choices = [
        *[Split(stage, axes[0], int(rng.choice([1, 2, 3, 4, 8, 32])), f"{fresh}o", f"{fresh}i")]
        * 3,
        Merge(stage, axes[:2], fresh),
        Reorder(stage, axes),
        *[RFactor(stage, axes[: rng.integers(1, 3)], fresh)] * 2,
        *(Bind(stage, axes[0], to) for to in ("group", "thread.x", "thread.y")),
        Vectorize(stage, axes[0]),
        Propagate(stage),
        *[
            ComputeAt(
                stage,
                host,
                [*schedule.axes(host), None][depth],
                str(rng.choice(["private", "local"])),
            )
        ]
        * 2,
    ]
    if schedule.axes(stage).get(axes[0]) in (2, 3, 4):
        choices.append(Unroll(stage, axes[0]))
    return choices[rng.integers(len(choices))]


def check_random_schedule(seed, backend):
    rng = np.random.default_rng(seed)
    shape = [int(rng.choice([1, 2, 5, 8, 13, 33])) for _ in range(rng.integers(1, 4))]
    axes = tuple(k for k in range(len(shape)) if rng.random() < 0.6)
    reducer, dynamic = REDUCERS[seed % len(REDUCERS)], bool(rng.random() < 0.3)

    def function(x):
        return treadle.reduce(reducer, x * 2, axis=axes)

    compiled, x = treadle.jit(function, backend=backend, dynamic=dynamic), normal(*shape, seed=seed)
    steps = []
    for number in range(24):
        trial = [*steps, random_step(rng, compiled.with_schedule(steps).schedule(x), f"s{number}")]
        try:
            kernels = compiled.schedule(x).apply(*trial).lower()
        except ScheduleError:
            continue
        held = {a.buffer for k in kernels for s in statements(k.body) for a, _ in accesses(s)}
        local = sum(b.size for b in held if b.space.value == "local")
        if all(kernel.thread_count <= 256 for kernel in kernels) and local <= 2048:
            steps = trial
    schedule = compiled.schedule(x).apply(*steps)
    (node,) = schedule.group.reductions
    siblings = [name for name, value in schedule.group.values.items() if value.node is node]
    assert list(assert_one_domain(schedule, siblings)) == [len(siblings)]
    expected = treadle.jit(function, backend="reference")(x)
    np.testing.assert_allclose(compiled.with_schedule(steps)(x), expected, rtol=2e-5, atol=2e-4)


@pytest.mark.parametrize(
    "seed", [*range(15), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(15, 30))]
)
def test_random_legal_schedules_equal_the_reference(seed):
    check_random_schedule(seed, "cpu" if seed % 3 == 0 else "reference:kernels")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 115))
def test_random_legal_schedules_on_every_backend(device, seed):
    check_random_schedule(seed, device.backend)
