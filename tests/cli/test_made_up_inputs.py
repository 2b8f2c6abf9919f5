"""One `--shape` serves all the inputs whose axes have the same names."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from encoder import Builder

from treadle.cli import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = {
        "shared": (["batch", "length"], ["length", "batch"], ["batch", 5]),
        "named": (["batch", "length"], ["batch", "length"], ["batch", "past"]),
        "unnamed": (["batch", "length"], ["batch", "length"], ["batch", None]),
    }
    for file, shapes in models.items():
        b = Builder()
        inputs = [b.input(name, shape, np.int64) for name, shape in zip("abc", shapes, strict=True)]
        outputs = [b.Cast(name, to=onnx.TensorProto.FLOAT, output=name.upper()) for name in inputs]
        onnx.save(b.model(*outputs), f"{file}.onnx")
    np.save("a.npy", np.full((2, 3), 7))


def run(line):
    words = f"run {line} --backend reference --output out.npz".split()
    return CliRunner().invoke(main, words, catch_exceptions=False)


def test_other_inputs_take_the_lengths_of_the_axes_that_they_share():
    result = run("shared.onnx --shape a=2,3")
    for name, shape in {"A": (2, 3), "B": (3, 2), "C": (2, 5)}.items():
        np.testing.assert_array_equal(np.load("out.npz")[name], np.ones(shape, "f4"), strict=True)
    assert "Made up the input 'b' too, with shape (3, 2)." in result.stderr


def test_a_real_input_tells_lengths_too():
    assert run("shared.onnx --input a=a.npy --shape c=2,5").exit_code == 0
    assert np.load("out.npz")["B"].shape == (3, 2)
    assert (np.load("out.npz")["A"] == 7).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shared.onnx --input a=a.npy", "missing inputs: 'b', 'c'"),
        ("named.onnx --shape a=2,3", "missing input: 'c'. Give each as --input c=FILE.npy, or as"),
        ("named.onnx --shape a=2,3", "--shape c=2,past for made-up values. The other inputs do"),
        ("unnamed.onnx --shape a=2,3", "--shape c=2,N for"),
        ("shared.onnx --shape a=2,3 --shape b=3,4", "do not settle the length of 'batch'"),
    ],
)
def test_an_input_is_not_made_up_unasked_or_by_a_guess(line, message):
    result = run(line)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
