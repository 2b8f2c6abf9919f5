"""What the tests of long-lived processes share: a small function and model, and child processes."""

import multiprocessing
import subprocess
import sys
import threading
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest

import treadle

CPU = pytest.param("cpu")
OPENCL = pytest.param("opencl", marks=[pytest.mark.backend("opencl"), pytest.mark.slow])
EMULATOR = pytest.param("cuda-emu", marks=[pytest.mark.backend("cuda"), pytest.mark.slow])
SLOW_CPU = pytest.param("cpu", marks=pytest.mark.slow)
KINDS = ["function", "model"]
WEIGHTS = np.arange(80, dtype=np.float32)
PATIENCE = 120  # seconds. Only a hang takes that long.


def rows(count, start=0):
    """Small whole numbers, so that every backend's arithmetic is exact."""
    return (np.arange(count * 80, dtype=np.float32).reshape(count, 80) + start) % 97


def formula(x, shift=1):
    return x * -WEIGHTS + shift


@treadle.jit(dynamic=True)
def decorated(x):
    return formula(x)


def proto(shift=1):
    """`formula` as a model. One kernel prepares its weights, and another runs."""
    from encoder import Builder

    b = Builder()
    product = b.Mul(b.input("x", ["n", 80]), b.Neg(WEIGHTS))
    return b.model(b.Add(product, float(shift), output="y"))


def make(kind, backend, shift=1, **options):
    options = {"backend": backend, "dynamic": True, **options}
    if kind == "model":
        return treadle.load(proto(shift), **options)
    return treadle.jit(lambda x: formula(x, shift), **options)


def call(program, x):
    return program.run({"x": x})["y"] if isinstance(program, treadle.Model) else program(x)


def check(program, x=None, shift=1):
    x = rows(3) if x is None else x
    np.testing.assert_array_equal(call(program, x), formula(x, shift), strict=True)


def together(*actions):
    """The results of the actions, which start at once, each in a thread of its own."""
    start, results = threading.Barrier(len(actions)), {}

    def run(k):
        start.wait()
        try:
            results[k] = actions[k]()
        except BaseException as error:
            results[k] = error

    threads = [threading.Thread(target=run, args=[k], daemon=True) for k in range(len(actions))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert len(results) == len(actions), "a thread hangs"
    for result in results.values():
        if isinstance(result, BaseException):
            raise result
    return [results[k] for k in range(len(actions))]


def in_a_fork(action):
    """What the action returns in a forked child."""
    context = multiprocessing.get_context("fork")
    answers, sink = context.Pipe(duplex=False)

    def run():
        try:
            sink.send((None, action()))
        except BaseException:
            sink.send((traceback.format_exc(), None))

    child = context.Process(target=run)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about other threads
        child.start()
    sink.close()
    try:
        assert answers.poll(PATIENCE), "the child hangs"
        failure, result = answers.recv()
    finally:
        child.kill()
        child.join()
        answers.close()
    assert not failure, failure
    return result


def refusal(action):
    with pytest.raises(treadle.BackendError) as caught:
        action()
    return str(caught.value)


def afresh(function, *arguments):
    """What a module-level function of a test's file prints in a new process."""
    lines = ["import runpy, sys", f"sys.path.insert(0, {str(Path(__file__).parent)!r})"]
    lines.append(f"names = runpy.run_path({function.__code__.co_filename!r})")
    lines.append(f"names[{function.__name__!r}](*{arguments!r})")
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
