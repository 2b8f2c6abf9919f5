"""Kernels that are written without barriers get those they need, and no others."""

import numpy as np
import pytest
from by_hand import Written
from corpus import mirrored, reverse_each_row, row_sums, zero_then_add
from targets import normal, softmax

import treadle
from treadle import RaceError
from treadle.ir import Barrier, DType, Hazard, Load, statements


def keep_to_oneself(b, x, y):
    t, tile = b.thread(32), b.local(DType.FLOAT32, (64,), "tile")
    with b.loop(x.shape[0]) as row:
        with b.loop(2) as half:
            b.store(tile[half * 32 + t], Load(x[row, 63 - half * 32 - t]))
        with b.loop(2) as half:
            b.store(y[row, half * 32 + t], Load(tile[half * 32 + t]))


def hazards(kernel):
    barriers = [s for s in statements(kernel.ir.body) if isinstance(s, Barrier)]
    return [hazard for barrier in barriers for _, hazard in barrier.reasons]


KERNELS = [
    (
        zero_then_add,
        row_sums,
        np.ones((64, 8192), np.float32),
        [Hazard.WRITE_AFTER_WRITE, Hazard.READ_AFTER_WRITE],
    ),
    (reverse_each_row, mirrored, normal(5, 64), [Hazard.WRITE_AFTER_READ, Hazard.READ_AFTER_WRITE]),
    (keep_to_oneself, mirrored, normal(5, 64), []),
]


@pytest.mark.parametrize(
    ("write", "function", "x", "expected"), KERNELS, ids=[k[0].__name__ for k in KERNELS]
)
def test_the_needed_barriers_are_inserted(target, write, function, x, expected):
    options = target.options(schedulers=[Written(write)])
    options["backend"] = options["backend"].replace(
        "reference", "reference:kernels", ":" not in target.backend
    )
    compiled = treadle.jit(function, **options)
    (kernel,) = compiled.lower(x).kernels
    assert hazards(kernel) == expected
    if target.backend != "cpu":  # there, a barrier is the end of a loop over the threads
        assert all(hazard.value in kernel.source for hazard in expected)
    if target.backend in ("cpu", "opencl:oclgrind"):  # the conformance suite runs the others
        target.check(function, x, compiled=compiled, exact=True)


@pytest.mark.parametrize(("write", "function", "x"), [kernel[:3] for kernel in KERNELS[:2]])
def test_without_them_the_kernel_is_refused(write, function, x):
    with pytest.raises(RaceError, match="race on local buffer"):
        treadle.jit(function, pipeline={"schedulers": [Written(write)], "remove": ["barriers"]})(x)


def test_a_barrier_cannot_go_under_a_condition_on_the_thread():
    def divergent(b, x, y):
        t, tile = b.thread(64), b.local(DType.FLOAT32, (64,), "tile")
        with b.when((31 - t,)):
            b.store(tile[t], Load(x[0, t]))
            b.store(y[0, t], Load(tile[31 - t]))

    with pytest.raises(RaceError, match="local buffer 'tile'"):
        treadle.jit(mirrored, pipeline={"schedulers": [Written(divergent)]})(normal(1, 64))


def test_generated_kernels_wait_for_local_memory_only():
    def block(x, w):
        return softmax(x @ w + 1) * 2

    for dynamic in (False, True):
        lowered = treadle.jit(block, pipeline="gpu-schedules", dynamic=dynamic).lower(
            normal(3, 70, 50), normal(50, 1100)
        )
        barriers = [
            s for k in lowered.kernels for s in statements(k.ir.body) if isinstance(s, Barrier)
        ]
        assert {buffer.label for barrier in barriers for buffer, _ in barrier.reasons} == {
            "left",
            "right",
            "partial",
        }
