import pickle
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle.testing import verify


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


WEIGHTS = {"w0": normal(20, 35), "b0": normal(35), "w1": normal(35, 3), "b1": normal(3)}


def perceptron(x):
    hidden = np.maximum(x.astype(float) @ WEIGHTS["w0"] + WEIGHTS["b0"], 0)
    return hidden @ WEIGHTS["w1"] + WEIGHTS["b1"]


def command(*arguments):
    program = Path(sysconfig.get_path("scripts"), "treadle")
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def file(tmp_path):
    np.savez(tmp_path / "net.mlp.npz", **WEIGHTS)
    return tmp_path / "net.mlp.npz"


def test_it_agrees_with_numpy_for_any_batch(file):
    model = treadle.load(file)
    for batch in (1, 40, 0, 7):
        x = normal(batch, 20)
        np.testing.assert_allclose(model.run({"x": x})["y"], perceptron(x), atol=1e-4)


def test_the_tools_take_it(file):
    x = normal(5, 20)
    model = pickle.loads(pickle.dumps(treadle.load(file)))
    verify(model, {"x": x}, expect={"y": perceptron(x).astype(np.float32)})
    result = command("run", file, "--shape", "x=5,20")
    assert "y: float32(5, 3)" in result.stdout


def test_the_command_lists_the_layers(file):
    assert "describe-mlp" in command("--help").stdout
    assert command("describe-mlp", file).stdout.splitlines() == [
        "layer 0: 20 -> 35, 735 parameters",
        "layer 1: 35 -> 3, 108 parameters",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w2": normal(3, 3)}, "must hold w0, b0"),
        ({"b1": normal(4)}, r"w1 has shape \(35, 3\), and b1 \(4,\)"),
        ({"w1": normal(34, 3)}, "w1 needs a row for each column of w0"),
        ({"b0": np.zeros(35)}, "must be float32"),
    ],
)
def test_an_inconsistent_file_is_refused(file, changes, message):
    np.savez(file, **WEIGHTS | changes)
    with pytest.raises(treadle.ModelError, match=message):
        treadle.load(file)


def test_a_damaged_file_is_refused(file):
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(treadle.ModelError, match="not an archive"):
        treadle.load(file)
    result = command("describe-mlp", file)
    assert result.returncode == 1
    assert "not an archive" in result.stderr
