"""Whole models against ONNX Runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from encoder import feeds
from targets import relative_error

import treadle

EXAMPLE = Path(__file__).parents[2] / "examples" / "similarity.py"


def expected(model, given):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, given)[
        0
    ]


@pytest.mark.slow
@pytest.mark.download
def test_minilm(device, minilm):
    if device.backend == "reference:kernels":
        device = type(device)("cpu", device.pipeline)  # the same kernels, in a fraction of the time
    path, given = minilm / "onnx/model.onnx", feeds(1, 128, 30522)
    got = treadle.load(path, **device.options()).run(given)["last_hidden_state"]
    assert relative_error(got, expected(path, given)) < 1e-4


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.backend("cuda")
@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_minilm_compiles_for_cuda(minilm, architecture):
    model = treadle.load(minilm / "onnx/model.onnx", backend=f"cuda:sm_{architecture}")
    kernels = model.lower(feeds(1, 128, 30522)).kernels
    assert {kernel.ir.label for kernel in kernels} == {
        "attention",
        "elementwise",
        "matmul",
        "rownorm",
    }
    for kernel in kernels:
        assert kernel.binary.startswith(b"\x7fELF")
        assert f"sm_{architecture}".encode() in kernel.binary


@pytest.mark.download
@pytest.mark.slow
def test_the_example_pairs_sentences_by_meaning(minilm):
    lines = subprocess.check_output(
        [sys.executable, EXAMPLE, "--model", minilm], text=True
    ).splitlines()
    scores = np.array([line.split()[1:5] for line in lines[1:]], float)
    np.testing.assert_array_equal(np.diag(scores), 1)
    assert np.argsort(scores)[:, -2].tolist() == [1, 0, 3, 2]
