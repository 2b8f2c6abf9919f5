"""A signal handler runs in the middle of a long call on `cpu`, and decides whether it goes on.

The endless calls would take hours, so a child that is not stopped is killed and the test fails.
"""

import functools
import os
import signal
import threading

import numpy as np
import pytest
from children import in_children

import treadle
from treadle import ops
from treadle.ir import (
    DType,
    Graph,
    Input,
    KernelBuilder,
    KernelCall,
    Op,
    Size,
    TensorType,
    apply,
)

HOURS = 2**44  # steps


def counting(kind, threads):
    """A function of `(groups, steps)`, in which each group counts its steps modulo 2**20."""
    groups, steps = Size("groups"), Size("steps")
    shape = Input(TensorType(DType.BOOL, (groups, steps, 0))).output()
    if kind == "kernel":
        k = KernelBuilder()
        y, group = k.output(DType.INT64, [groups]), k.group(groups)
        with k.loop(steps):
            k.store(y[group], apply(Op.FLOOR_MOD, k.load(y[group]) + 1, 2**20))
        outputs = KernelCall(k.finish(), (), (y,), ()).outputs
    else:

        def step(_, y):
            return [ops.elementwise(Op.FLOOR_MOD, ops.add(y, 1), 2**20)]

        # One kernel takes the whole of the loop over a short row, and the plan drives the other.
        shape_of = {"small trips": [groups], "large trips": [groups, 100]}
        zeros = ops.broadcast_to(ops.constant(0, DType.INT64), shape_of[kind])
        outputs = ops.loop(step, [zeros], trips=steps)
    graph = Graph((shape,), tuple(outputs), (groups, steps))
    compiled = treadle.compile(graph, backend="cpu", threads=threads)
    return lambda *extents: compiled(np.empty((*extents, 0), bool))[0]


def alarm(handler, interval=0):
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05, interval)


def stop(run, *extents):
    alarm(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run(*extents)
    assert (run(3, 5) == 5).all()


def test_ctrl_c_stops_every_kind_of_long_call():
    alone, shared = counting("kernel", 1), counting("kernel", 2)
    small, large = counting("small trips", 1), counting("large trips", 1)
    cases = [(alone, 1, HOURS), (shared, 2, HOURS), (small, 1, HOURS), (large, 1, HOURS)]
    cases += [(alone, 2**24, 10**5), (shared, 2**24, 10**5)]
    for run in (alone, shared, small, large):
        run(2, 2)
    assert in_children(*(functools.partial(stop, *case) for case in cases)) == [0] * len(cases)


def handled_in_a_call(run, action):
    """The steps and the result of a call in whose middle a handler ran `action` and returned.

    Python merges the signals that wait, so a second run of the handler was inside the call.
    """
    for steps in (2**k + 7 for k in range(24, 40)):
        seen = []

        def handle(_, frame, seen=seen):
            if frame.f_code.co_name == "launch" and len(seen) < 3:
                seen.append(None)
                if len(seen) == 1:
                    action()

        alarm(handle, 0.02)
        result = run(2, steps)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if len(seen) > 1:
            return steps, result
    raise AssertionError("no handler ran inside a call")


@pytest.mark.slow
def test_a_handler_that_returns_may_make_calls_and_wait_for_those_of_other_threads():
    run, results = counting("kernel", 2), []
    run(2, 2)

    def calls():
        other = threading.Thread(target=lambda: results.append(run(2, 4).tolist()))
        results.append(run(2, 3).tolist())
        other.start()
        other.join()

    def child():
        steps, result = handled_in_a_call(run, calls)
        assert result.tolist() == [steps % 2**20] * 2
        assert results[-2:] == [[3, 3], [4, 4]]

    assert in_children(child) == [0]


@pytest.mark.slow
def test_ctrl_c_stops_a_call_that_waits_for_the_pool_but_not_the_thread_that_has_it():
    run = counting("kernel", 2)
    run(2, 2)

    def child():
        other = threading.Thread(target=run, args=(2, HOURS), daemon=True)
        other.start()
        other.join(0.2)
        alarm(signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            run(2, HOURS)
        other.join(0.3)
        os._exit(not other.is_alive())

    assert in_children(child) == [0]
