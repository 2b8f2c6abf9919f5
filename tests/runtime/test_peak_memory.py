"""Loading and running a model takes at most 2.5 times its weights, its arena and 300 MB."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from encoder import Builder

WEIGHTS, WIDTH = 2**27, 1024  # bytes, and the extent of a layer

# The small model goes first, so that the growth after it is not that of libraries and drivers.
SCRIPT = """
import json, sys, numpy as np, treadle
from treadle.ir import Lifetime

def status(field):
    return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) * 1024

def run(path, batches):
    model = treadle.load(path, backend=sys.argv[1])
    for batch in batches:
        feeds = {"x": np.ones((batch, model.inputs[0].shape[1]), np.float32)}
        np.testing.assert_allclose(*model.run(feeds).values(), 1, rtol=1e-4)
    return model, feeds

run(sys.argv[2], [8])
before = status("VmRSS")
model, feeds = run(sys.argv[3], [8, 1, 20])  # a specialised program, then a symbolic one
peak = status("VmHWM")
slots = treadle.load(sys.argv[3], backend=sys.argv[1]).lower(feeds).plan.slots
print(json.dumps([before, peak, sum(s.nbytes for s in slots if s.lifetime is Lifetime.SCRATCH)]))
"""


def averages(layers, dtype):
    """Each layer replaces every element by the mean of its row."""
    b = Builder(14)
    x = b.input("x", ["batch", WIDTH])
    for _ in range(layers):
        if dtype is np.int8:
            weight = b.DequantizeLinear(np.ones((WIDTH, WIDTH), dtype), 1 / WIDTH)
        else:
            weight = np.full((WIDTH, WIDTH), 1 / WIDTH, dtype)
        x = b.Relu(b.MatMul(x, weight))
    return b.model(x)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("backend", "dtype", "external"),
    [
        ("cpu", np.float32, False),
        ("cpu", np.float32, True),
        ("cpu", np.int8, False),
        pytest.param("opencl", np.float32, False, marks=pytest.mark.backend("opencl")),
    ],
)
def test_weights_are_not_copied_too_often(tmp_path, cache, backend, dtype, external):
    small, large = tmp_path / "small.onnx", tmp_path / "large.onnx"
    layers = WEIGHTS // (WIDTH * WIDTH * np.dtype(dtype).itemsize)
    onnx.save(averages(1, dtype), small)
    onnx.save(averages(layers, dtype), large, save_as_external_data=external)
    environment = {**os.environ, "POCL_CACHE_DIR": str(tmp_path / "pocl")}
    command = [sys.executable, "-c", SCRIPT, backend, small, large]
    before, peak, arena = json.loads(subprocess.check_output(command, env=environment))
    for file in tmp_path.iterdir():  # pytest keeps its last folders
        if file.is_file():
            file.unlink()
    assert arena < WEIGHTS / 8
    assert peak - before <= 2.5 * WEIGHTS + arena
    assert peak <= 2.5 * WEIGHTS + arena + 300e6
