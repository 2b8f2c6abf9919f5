"""`treadle opt`, and graph text as a program."""

import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from targets import normal

import treadle
from treadle.cli import main

GRAPH = """size n = 3
assume n - 2 >= 0
graph(%x: float32(n, 64), %w: float32(64, 2) fixed, %b: float32(n + 1)) {
  %p = matmul(%x, %w)
  %t = tanh(%p)
  %c = neg(%b)
  return %t, %c
}"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("g.tir").write_text(GRAPH)
    Path("bad.tir").write_text(GRAPH.replace("tanh", "tanhh"))
    Path("binary.tir").write_bytes(b"\x80")
    Path("sums.py").write_text("def f(x):\n    return (x * x).sum(1)\n")


def opt(line, text=None):
    result = CliRunner().invoke(main, ["opt", *line.split()], text, catch_exceptions=False)
    assert result.exit_code == result.output.startswith("error: ")
    return result.output


def test_passes_run_with_their_options():
    assert opt("g.tir --pass fuse").count("fused(") == 2
    assert opt("- --pass fuse:max_ops=1,max_inputs=4", GRAPH).count("fused(") == 3
    assert opt("-", GRAPH.encode("utf-16")) == opt("g.tir")


def test_a_function_becomes_a_graph_and_then_a_kernel():
    fused = opt("sums.py:f --shape x=2,1024 --pipeline gpu-schedules")
    bare = opt("- --kernel 0 --pipeline gpu-schedules --pass unroll", fused)
    assert ("  local " in bare, "barrier" in bare) == (True, False)
    assert "barrier(" in opt("- --pass barriers", bare)
    assert "barrier(" in opt("sums.py:f --shape x=2,1024 --pipeline gpu-schedules --kernel 0")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bad.tir", "bad.tir:5:8: no op named 'tanhh'. Did you mean 'tanh'?"),
        ("absent.tir", "cannot read absent.tir"),
        ("binary.tir", "binary.tir is not UTF-8"),
        ("g.tir --pass fuze", "Did you mean 'fuse'?"),
        ("g.tir --pass fuse:max_op=1", "Did you mean 'max_ops'?"),
        ("g.tir --pass fuse:1", "fuse:OPTION=VALUE"),
        ("g.tir --pass unroll", "the kernel pass 'unroll' cannot run on a graph"),
        ("g.tir --kernel 9", "there is no kernel 9"),
    ],
)
def test_mistakes(line, message):
    assert message in opt(line)


@pytest.mark.parametrize("dynamic", [False, True])
def test_graph_text_runs_as_a_model(dynamic):
    Path("fused.tir").write_text(opt("g.tir --pipeline default"))
    model = treadle.load("fused.tir", backend="reference:kernels", dynamic=dynamic)
    assert [info.shape for info in model.inputs] == [("n", 64), (64, 2), (None,)]
    for n in (2, 5):
        x, w, b = normal(n, 64), normal(64, 2, seed=n), normal(n + 1)
        first, second = model.run({"0": x, "1": w, "2": b}).values()
        np.testing.assert_allclose(first, np.tanh(x.astype(np.float64) @ w), atol=1e-5)
        np.testing.assert_array_equal(second, -b)
    with pytest.raises(treadle.InputError, match=r"has shape \(5,\), but must have \(6,\)"):
        model.run({"0": x, "1": w, "2": b[1:]})
    with pytest.raises(treadle.IRError, match="does not hold for these inputs"):
        model.run({"0": x[:1], "1": w, "2": b[:2]})
