"""Running out of memory is an error that gives the size wanted, and the next call works."""

import re
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
from encoder import Builder
from lasting import CPU, EMULATOR, KINDS, OPENCL, SLOW_CPU, afresh, check, make, refusal, rows

import treadle

MIB = 1 << 20


def wanted(action):
    found = re.search(r"^out of memory: .* (\d+) bytes", message := refusal(action))
    assert found, message
    return int(found[1])


def vast(count):
    return np.broadcast_to(rows(1), (count, 80))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", [CPU, OPENCL, EMULATOR])
def test_an_array_that_no_machine_could_hold(backend, kind):
    program, count = make(kind, backend), 1 << 50
    check(program)
    assert wanted(lambda: check(program, vast(count))) == count * 320
    check(program)


def test_the_interpreter_and_a_trace_tell_what_numpy_wanted():
    assert wanted(lambda: check(make("model", "reference"), vast(1 << 50))) >= 1 << 50
    copying = treadle.jit(lambda x: x + np.random.random(1 << 50).sum(), backend="reference")
    assert wanted(lambda: copying(rows(1))) == 8 << 50


@pytest.mark.parametrize("backend", [SLOW_CPU, OPENCL, EMULATOR])
def test_an_output_too_large_for_a_grid_or_for_64_bits(backend):
    def outer(x):
        return x[:, None, None, None] * x[:, None, None] * x[:, None] * x

    program, x = treadle.jit(outer, backend=backend, dynamic=True), np.ones(1 << 17, np.float32)
    for count in (1 << 17, 3, 1 << 14, 1 << 17, 2):
        if count < 9:
            np.testing.assert_array_equal(program(x[:count]), outer(x[:count]))
        else:
            assert wanted(lambda: program(x[:count])) == 4 * count**4  # noqa: B023


def allow(spare):
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + spare, resource.RLIM_INFINITY))


def run_short(backend, path):
    def corner(x):
        return np.cumsum(x[:, None] * x, 0)[-1]  # its intermediate is the large one

    x = np.ones(1 << 14, np.float32)
    outer = treadle.jit(lambda x: x[:, None] * x, backend=backend, dynamic=True)
    summed = treadle.jit(corner, backend=backend, dynamic=True)
    b = Builder()
    column = b.Unsqueeze(b.input("x", ["n"]), axes=[1])
    model = treadle.load(b.model(b.Mul(column, "x", output="y")), backend=backend, dynamic=True)
    programs = [outer, summed, lambda x: model.run({"x": x})["y"]]
    programs.append(lambda x: treadle.to_numpy(model.run({"x": x}, keep_on_device=["y"])["y"]))
    expected = [program(x[:9]) for program in programs]
    allow(200 * MIB)
    for program, small in zip(programs, expected, strict=True):
        assert wanted(lambda: program(x)) == 1 << 30  # noqa: B023
        np.testing.assert_array_equal(program(x[:9]), small)
    if backend == "cpu":
        for count in (5000, 5500, 6000):  # they fit only if the blocks kept for reuse are let go
            assert outer(x[:count]).shape == (count, count)
        allow(20 * MIB)
        assert wanted(lambda: treadle.load(path)) >= 1 << 30
        check(make("model", "reference"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
@pytest.mark.parametrize("backend", [SLOW_CPU, OPENCL, EMULATOR])
def test_under_a_limit_on_the_address_space(backend, tmp_path):
    b = Builder()
    model = b.model(b.Add(b.input("x", [1]), np.zeros(1, np.float32), output="y"))
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.dims[0], weight.data_location = 1 << 28, weight.EXTERNAL
    weight.external_data.add(key="location", value="weights")
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(1 << 30)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    afresh(run_short, backend, str(path))
