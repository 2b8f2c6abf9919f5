"""`verify` catches a wrong converter, with another engine's outputs or with Python itself."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from encoder import Builder

import treadle
from treadle.cli import main
from treadle.ir import DType, Graph, Input, Map, Op, TensorType
from treadle.testing import MiscompileError, verify

PLUGIN = """
from treadle import ops
from treadle.ir import DType, Op
from treadle.pipeline import Converter, hook

TREADLE_API = 1

def dequantize(node):
    "It takes the zero point for 0."
    return ops.elementwise(Op.MUL, ops.cast(node[0], DType.FLOAT32), node[1])

@hook
def treadle_converters():
    return [
        Converter("onnx", "DequantizeLinear", dequantize),
        Converter("numpy", "i0", lambda trace, x: ops.elementwise(Op.EXP, trace.value(x))),
    ]
"""
PROGRAMS = """
import itertools, numpy as np
calls = itertools.count(1)

def pair(x): return x * 2, {"total": float(x.sum()), "count": len(x)}
def bessel(x): return np.i0(x)
def in_place(x): x[1:] = np.i0(x[1:])
def halves(x): return np.cumsum(np.tile(x * x, 4000).astype(np.float16))
def counting(x): return x * next(calls)
"""
Q = np.uint8([[120, 128, 140], [0, 255, 7]])


@pytest.fixture(autouse=True)
def outputs(tmp_path, monkeypatch):
    """What ONNX Runtime makes of the model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    b = Builder()
    real = b.DequantizeLinear(
        b.input("q", [2, 3], np.uint8), np.float32(0.1), np.uint8(128), output="real"
    )
    onnx.save(b.model(real, b.Relu(real, output="positive")), "m.onnx")
    np.savez("in.npz", q=Q)
    Path("programs.py").write_text(PROGRAMS)
    real, positive = onnxruntime.InferenceSession("m.onnx").run(None, {"q": Q})
    np.savez("out.npz", positive=positive, real=real)
    return real, positive


def command(line):
    arguments = [*line.split(), "--backend", "reference"]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_a_wrong_zero_point_is_blamed_on_the_import(site):
    site("stranger", PLUGIN)
    trusting = command("verify m.onnx --input in.npz")
    assert trusting.exit_code == 0
    assert "Not checked: the import" in trusting.stdout
    result = command("verify m.onnx --input in.npz --expect out.npz --json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["culprit"], found["reproducer"]) == (1, "the import", None)
    assert "output 'real' differs in 6 of 6 elements" in found["message"]
    assert "'onnx:DequantizeLinear' from stranger" in found["message"]


def test_outputs_may_be_named_or_not_and_may_be_wider(outputs):
    np.savez("unnamed.npz", *outputs)
    np.savez("wide.npz", *(array.astype(np.float64) for array in outputs))
    command("run m.onnx --input in.npz --output own.npz")
    for file in ("out.npz", "unnamed.npz", "wide.npz", "own.npz"):
        found = json.loads(command(f"verify m.onnx --input in.npz --expect {file} --json").stdout)
        assert (found["ok"], found["unchecked"]) == (True, None)
        assert found["message"].endswith(f"and the reference with {file}")


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda a, b: np.savez("bad", real=a), "bad.npz lacks these outputs: 'positive'"),
        (lambda a, b: np.savez("bad", reel=a, positive=b), "no such output. Did you mean 'real'?"),
        (lambda a, b: np.savez("bad", a), "has 1 unnamed arrays"),
        (lambda a, b: np.savez("bad", a, b.T), "shape (3, 2) for 'positive', but the program"),
        (lambda a, b: np.savez("bad", a.astype("f2"), b), "has float16 for 'real'"),
        (lambda a, b: np.savez("bad", {"real": a}), "pickled Python objects"),
        (lambda a, b: None, "cannot read bad.npz"),
    ],
)
def test_outputs_that_do_not_fit_are_one_clear_error(outputs, save, message):
    save(*outputs)
    result = command("verify m.onnx --input in.npz --expect bad.npz")
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.partition("error: ")[2]


def test_a_function_is_compared_with_what_run_saved():
    command("run programs.py:pair --shape x=4 --output own.npz")
    assert command("verify programs.py:pair --shape x=4 --expect own.npz").exit_code == 0
    np.savez("other.npz", **(dict(np.load("own.npz")) | {"output_1.count": 5}))
    result = command("verify programs.py:pair --shape x=4 --expect other.npz")
    assert "output 'output_1.count' differs in 1 of 1 elements: at [] it is 4" in result.stdout


@pytest.mark.parametrize(
    ("function", "status", "words"),
    [
        ("pair", 0, "and the reference with the function in plain Python"),
        ("bessel", 1, "the tracing is at fault: before any pass, output 'output' differs"),
        ("in_place", 1, "argument 'x' differs in 3 of 4 elements"),
        ("halves", 0, "NumPy adds up 16-bit floats less accurately"),
        ("counting", 0, "Not checked: the tracing, since the function gives other results"),
    ],
)
@pytest.mark.parametrize("limit", ["", "--seconds 1e6"])
def test_a_function_is_compared_with_plain_python(site, function, status, words, limit):
    site("stranger", PLUGIN)
    result = command(f"verify programs.py:{function} --shape x=4 {limit}")
    assert result.exit_code == status
    assert words in result.stdout


def test_a_test_can_check_a_model_a_function_or_a_graph(site, outputs):
    verify(treadle.load("m.onnx", backend="reference"), {"q": Q}, expect=outputs)
    site("stranger", PLUGIN)
    with pytest.raises(MiscompileError, match="the import is at fault"):
        verify(treadle.load("m.onnx"), {"q": Q}, expect="out.npz")
    with pytest.raises(MiscompileError, match="'numpy:i0' from stranger"):
        verify(lambda x: np.i0(x), [np.ones(3)])
    x = Input(TensorType(DType.INT32, (2,))).output()
    graph, given = Graph((x,), Map(Op.NEG, (x,)).outputs), [np.int32([1, 2])]
    verify(graph, given, backend="reference", expect=[[-1, -2]])
    with pytest.raises(MiscompileError, match=r"at \[1\] it is -2, not 2"):
        verify(graph, given, expect={"output_0": [-1, 2]})


def test_a_check_against_python_leaves_the_callers_arrays_alone():
    def double(x):
        x *= 2

    x = np.ones(3)
    verify(double, [x], backend="reference")
    assert x.tolist() == [1, 1, 1]
