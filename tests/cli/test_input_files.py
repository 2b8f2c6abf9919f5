"""`--input` takes a whole `.npz` file, alone or beside the other forms."""

import json
import pickle
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from encoder import Builder
from targets import normal

from treadle import __version__
from treadle.cli import main

X, Y = normal(2, 3), normal(2, 3, seed=1)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    b = Builder()
    onnx.save(b.model(b.Sub(b.input("x", [2, 3]), b.input("a/y:0", [2, 3]), output="z")), "m.onnx")
    Path("difference.py").write_text("def f(x, y, k=1.0):\n    return (x - y) * k\n")
    Path("lr=0.1").mkdir()
    np.savez("named.npz", **{"a/y:0": Y, "x": X})
    np.savez_compressed("lr=0.1/positional.npz", X, Y)
    np.savez("x.npz", x=X)
    np.save("y.npy", Y)


def treadle(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("m.onnx --input named.npz", X - Y),
        ("m.onnx --input lr=0.1/positional.npz", X - Y),
        ("m.onnx --input a/y:0=y.npy --input x.npz", X - Y),
        ("difference.py:f --input lr=0.1/positional.npz --input k=2.0", (X - Y) * 2),
    ],
)
def test_an_archive_gives_inputs_by_name_or_by_position(flags, expected):
    assert treadle(f"run {flags} --backend reference --output out.npz").exit_code == 0
    (result,) = np.load("out.npz").values()
    np.testing.assert_array_equal(result, expected)


def test_an_archive_keeps_bfloat16():
    np.savez("half.npz", *np.array([[3, 5], [1, 1]], ml_dtypes.bfloat16))
    found = treadle("run difference.py:f --input half.npz --backend reference --json").stdout
    summary = json.loads(found)["outputs"]["output"]
    assert (summary["dtype"], summary["min"], summary["max"]) == ("bfloat16", 2, 4)


@pytest.mark.parametrize(
    "command",
    [
        "bench --backend reference:kernels",
        "explain --repeats 0",
        "verify --backend reference",
        "opt",
        "export -o exported",
        pytest.param("tune --budget 1 --tuning tuned.json", marks=pytest.mark.slow),
    ],
)
def test_every_command_that_takes_a_program_takes_an_archive(command):
    result = treadle(f"{command} m.onnx --input named.npz")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input absent.npz", "cannot read absent.npz: No such file"),
        ("--input x.npz", "missing input: 'a/y:0'"),
        ("--input named.npz --input x=y.npy", "given twice: by --input named.npz and by --input x"),
        ("--input named.npz --shape x=2,3", "'x' is given twice"),
        ("--input extra.npz", "extra.npz holds 'X', but the program has no such input. Did you"),
        ("--input three.npz", "holds 'arr_2'"),
        ("--input both.npz", "gives input 'x' twice"),
        ("--input empty.npz", "holds no arrays"),
        ("--input objects.npz", "'x' in objects.npz holds pickled Python objects"),
        ("--input x=objects.npy", "objects.npy holds pickled Python objects"),
        ("--input pickle.npz", "pickle.npz is damaged or is not a .npz file"),
        ("--input cut.npz", "cut.npz is damaged"),
        ("--input other.npz", "holds 'notes.txt', which is not a NumPy array"),
        ("--input single.npz", "one array with no name"),
        ("--input y.npy", "takes NAME=VALUE or FILE.npz"),
        ("--input named.npz --output named.npz", "this command reads it"),
    ],
)
def test_a_bad_archive_is_one_clear_error(flags, message):
    np.savez("extra.npz", X=X)
    np.savez("three.npz", X, Y, X)
    np.savez("both.npz", X, x=X)
    np.savez("empty.npz")
    np.savez("objects.npz", x={"x": X})
    np.save("objects.npy", {"x": X})
    Path("pickle.npz").write_bytes(pickle.dumps({"x": X}))
    Path("cut.npz").write_bytes(Path("named.npz").read_bytes()[:-40])
    Path("single.npz").write_bytes(Path("y.npy").read_bytes())
    with zipfile.ZipFile("other.npz", "w") as archive:
        archive.writestr("notes.txt", "")
    result = treadle(f"run m.onnx {flags}")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_the_command_gives_the_packages_version():
    assert treadle("--version").stdout == f"treadle, version {__version__}\n"
