import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import treadle
from treadle.ir import DType, Graph, Input, TensorType
from treadle.ops import matmul
from treadle.testing import Sample, assert_keeps_contracts, assert_preserves_values
from treadle_low_rank import LowRank

PIPELINE = Path(__file__).parents[1] / "pipeline.yaml"
X = np.random.default_rng(0).normal(size=(7, 40)).astype(np.float32)
# It runs the model, and prints whether the graph passes ran.
SCRIPT = """
import logging, sys, numpy as np, treadle
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("treadle").setLevel(logging.INFO)
np.save("y.npy", treadle.load("model.onnx", pipeline=sys.argv[1]).run({"x": np.load("x.npy")})["y"])
"""


def of_rank(rank, seed=0):
    random = np.random.default_rng(seed)
    return (random.normal(size=(40, rank)) @ random.normal(size=(rank, 50)) / 10).astype(np.float32)


def model(weight):
    made = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        layer (float[rows, 40] x) => (float[rows, 50] y) { y = MatMul(x, w) }
    """)
    made.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return made


def ranks(lowered):
    plan = lowered.plan
    assert not any(map(plan.host_call, plan.run))
    return [node.rank for node in map(plan.host_call, plan.prepare) if node]


@pytest.mark.parametrize(("rank", "expected"), [(1, [1]), (6, [6]), (22, [22]), (23, [])])
@pytest.mark.parametrize("backend", ["cpu", "reference:kernels"])
def test_the_singular_values_choose_the_rank(backend, rank, expected):
    weight = of_rank(rank)
    loaded = treadle.load(model(weight), backend=backend, pipeline=PIPELINE)
    assert ranks(loaded.lower({"x": X})) == expected
    np.testing.assert_allclose(loaded.run({"x": X})["y"], X.astype(float) @ weight, atol=1e-4)


def test_new_weights_in_the_same_file_give_no_stale_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    np.save("x.npy", X)

    def compiles(weight):
        onnx.save(model(weight), "model.onnx")
        log = subprocess.check_output([sys.executable, "-c", SCRIPT, PIPELINE], text=True)
        np.testing.assert_allclose(np.load("y.npy"), X.astype(float) @ weight, atol=1e-4)
        return "optimising" in log

    weights = [of_rank(2), of_rank(9), of_rank(2, seed=1), of_rank(2)]
    assert [*map(compiles, weights)] == [True, True, True, False]


def test_an_argument_is_left_alone():
    assert ranks(treadle.jit(np.matmul, pipeline=PIPELINE).lower(X, of_rank(2))) == []


@pytest.mark.parametrize("check", [assert_preserves_values, assert_keeps_contracts])
def test_it_passes_the_assertions(check):
    x = Input(TensorType(DType.FLOAT32, (7, 40))).output()
    weight = Input(TensorType(DType.FLOAT32, (40, 50)), fixed=True).output()
    check(LowRank(), Sample(Graph((x, weight), (matmul(x, weight),)), [X, of_rank(3)]))
