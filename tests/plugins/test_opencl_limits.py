"""What OpenCL leaves to a driver changes no result: the driver here claims less than it can do."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest
from targets import normal

import treadle
from treadle.plugins.opencl import _backend

pytestmark = pytest.mark.backend("opencl")
FLAGS = cl.device_fp_config
EXACT_DIVISION = FLAGS.CORRECTLY_ROUNDED_DIVIDE_SQRT


@pytest.fixture
def claiming(monkeypatch):
    """Puts in the first device's place one that gives these answers to the driver's queries."""
    config, search = (
        _backend._working_devices()[0].handle.single_fp_config,
        _backend._search.__wrapped__,
    )

    def claim(*, without=0, **answers):
        answers["single_fp_config"] = config & ~without
        for name, answer in answers.items():
            monkeypatch.setattr(cl.Device, name, answer)
        devices = search()
        monkeypatch.setattr(_backend, "_search", lambda: devices)
        return devices[0]

    return claim


def source(function, *arguments):
    return treadle.jit(function, backend="opencl").lower(*arguments).kernels[0].source


def test_contraction_is_off_except_in_a_multiply_add():
    assert source(lambda x: x * x + x, normal(8)).count("FP_CONTRACT") == 1
    lines = source(np.exp, normal(8)).splitlines()
    assert lines[0] == "#pragma OPENCL FP_CONTRACT OFF"
    assert lines[lines.index("#pragma OPENCL FP_CONTRACT ON") + 1] == "return a * b + c; }"


@pytest.mark.parametrize(
    ("flag", "problem"),
    [(FLAGS.DENORM, "subnormals"), (FLAGS.INF_NAN, "NaN"), (FLAGS.ROUND_TO_NEAREST, "nearest")],
)
def test_float32_that_is_not_ieee_is_refused_unless_the_user_accepts_it(
    claiming, monkeypatch, flag, problem
):
    x = normal(8)
    claiming(without=flag)
    for function in (lambda x: x * x, lambda x: x > 0, lambda x: x.astype(np.float64)):
        with pytest.raises(treadle.UnsupportedError, match=f"{problem}.*TREADLE_OPENCL_INEXACT=1"):
            source(function, x)
    assert source(lambda x: x[::-1], x)
    assert source(lambda x: x * x, x.astype(np.float64))
    assert source(lambda x: x * x, np.arange(8))
    monkeypatch.setenv("TREADLE_OPENCL_INEXACT", "1")
    claiming(without=flag)
    assert source(lambda x: x * x, x)


@pytest.mark.slow
def test_a_program_that_was_accepted_once_is_not_served_from_the_cache(claiming, monkeypatch):
    x = normal(8)
    monkeypatch.setenv("TREADLE_OPENCL_INEXACT", "1")
    claiming(without=FLAGS.DENORM)
    np.testing.assert_array_equal(treadle.jit(np.square, backend="opencl")(x), x * x)
    monkeypatch.delenv("TREADLE_OPENCL_INEXACT")
    claiming(without=FLAGS.DENORM)
    with pytest.raises(treadle.UnsupportedError, match="subnormals"):
        treadle.jit(np.square, backend="opencl")(x)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_inexact_division_and_roots_go_through_float64(claiming, dtype):
    def function(x, y):
        return x / y, np.sqrt(x), x // y

    x, y = (abs(normal(2, 1001)) + 0.01).astype(dtype)
    claiming(without=EXACT_DIVISION)
    assert "double" in source(np.divide, x, y)
    assert "double" in source(np.sqrt, x)
    for got, expected in zip(
        treadle.jit(function, backend="opencl")(x, y), function(x, y), strict=True
    ):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_inexact_division_is_refused_without_float64(claiming):
    claiming(without=EXACT_DIVISION, double_fp_config=0)
    assert source(lambda x: x * x, normal(8))
    for function in (np.sqrt, lambda x: 3 / x, lambda x: x // 3):
        with pytest.raises(treadle.UnsupportedError, match="does not round division"):
            source(function, normal(8))


@pytest.fixture
def small_groups(monkeypatch):
    """The driver allows each kernel 16 threads, whatever it allows the device."""
    real = cl.Kernel.get_work_group_info

    def answer(kernel, query, device):
        is_limit = query == cl.kernel_work_group_info.WORK_GROUP_SIZE
        return 16 if is_limit else real(kernel, query, device)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", answer)


@pytest.mark.slow
def test_a_gpu_is_scheduled_within_the_limit_of_its_kernels(claiming, small_groups):
    assert claiming(type=cl.device_type.GPU).traits.max_threads == 16
    x = np.arange(3000, dtype=np.int32).reshape(3, 1000)
    np.testing.assert_array_equal(treadle.jit(lambda x: x.max(1), backend="opencl")(x), x.max(1))


@pytest.mark.slow
def test_a_kernel_with_more_threads_than_the_driver_allows_it_is_refused(small_groups):
    compiled = treadle.jit(lambda x: x - 17, backend="opencl", pipeline="gpu-schedules")
    with pytest.raises(treadle.BackendError, match=r"\d+ threads in a group, .* only 16"):
        compiled(normal(5000))


WITHOUT_LINKER = """
import os, sys, numpy, treadle

if sys.argv[2] == "after the search":
    treadle.jit(numpy.negative, backend="opencl:portable")
os.environ["PATH"] = sys.argv[1]
try:
    print(treadle.jit(numpy.negative, backend="opencl:portable")(numpy.ones(2)))
except treadle.BackendError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("linker", "when"), [("absent", "first"), ("broken", "first"), ("absent", "after the search")]
)
def test_pocl_without_a_linker_does_not_abort_the_process(tmp_path, linker, when):
    if linker == "broken":
        (tmp_path / "ld").write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / "ld").chmod(0o700)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_LINKER, tmp_path, when],
        env=os.environ | {"POCL_CACHE_DIR": str(tmp_path / "pocl")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    # A build of PoCL that brings its own linker gives the answer.
    assert "no working 'ld' is on PATH" in done.stdout or done.stdout == "[-1. -1.]\n"
