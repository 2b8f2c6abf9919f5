import io
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from children import in_children, limit_file_size
from click.testing import CliRunner
from encoder import Builder
from targets import normal

from treadle.cli import main

PROGRAM = """\
import numpy as np, treadle

@treadle.jit(backend="absent")
def scale(x, k=2.0):
    return x * k, {"file": x.sum()}

def bessel(x):
    return np.i0(x)

largest = max

def leave():
    raise SystemExit(0)

def clash():
    return {"a.b": 1, "a": {"b": 2}}

def vast():
    return 10**30
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    b = Builder()
    onnx.save(b.model(b.Relu(b.input("pixels", ["n", 3]), output="file")), "m.onnx")
    np.save("x.npy", normal(2, 3))
    np.savez("x.npz", pixels=normal(2, 3))
    (tmp_path / "torn.npy").write_bytes(Path("x.npy").read_bytes().replace(b"'sh", b"'''"))
    (tmp_path / "program.py").write_text(PROGRAM)


def treadle(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_run_saves_a_models_outputs():
    result = treadle("run m.onnx --input pixels=x.npy --output out.npz")
    assert result.stdout.startswith("file: float32(2, 3)  min 0")
    np.testing.assert_array_equal(np.load("out.npz")["file"], np.maximum(normal(2, 3), 0))


def test_run_makes_up_inputs_from_shapes():
    summary = json.loads(treadle("run m.onnx --shape pixels=5,3 --json").stdout)
    assert summary["outputs"]["file"]["shape"] == [5, 3]


def test_run_calls_a_function_and_its_flags_beat_the_decorators():
    treadle("run program.py:scale --backend cpu --input x=x.npy --input k=3.0 --output out.npz")
    assert list(np.load("out.npz")) == ["output_0", "output_1.file"]
    np.testing.assert_array_equal(np.load("out.npz")["output_0"], normal(2, 3) * 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run n.onnx", "there is no file n.onnx. Did you mean 'm.onnx'?"),
        ("run m.onnx", "missing input: 'pixels'"),
        ("run m.onnx --shape pixel=1,3", "Did you mean 'pixels'?"),
        ("run m.onnx --shape pixels=1,4", "the model takes (n, 3)"),
        ("run m.onnx --shape pixels=a", "whole numbers"),
        ("run m.onnx --input pixels=y.npy", "cannot read y.npy"),
        ("run m.onnx --input pixels=m.onnx", "not a .npy file"),
        ("run m.onnx --input pixels=x.npz", "x.npz is an archive"),
        ("run m.onnx --input pixels={[]:1}", "cannot read {[]:1}"),
        ("run program.py:largest", "TypeError: max"),
        ("run m.onnx --backend CPU", "Did you mean 'cpu'?"),
        ("run m.onnx --backend cpus", "Did you mean 'cpu'?"),
        ("run m.onnx --pipeline defualt", "Did you mean 'default'?"),
        ("run m.onnx --output absent/out.npz", "no such folder"),
        ("run m.onnx --input pixels=torn.npy", "torn.npy is damaged"),
        ("run m.onnx --input pixels=x.npy --output ./x.npy", "this command reads it"),
        ("explain m.onnx --html m.onnx", "this command reads it"),
        ("verify program.py:bessel --output program.py", "this command reads it"),
        ("verify m.onnx --tolerance nan", "must be numbers"),
        pytest.param(f"run m.onnx --output {'n' * 300}/out", "too long", id="long name"),
        ("verify program.py:leave", "program.py:13: SystemExit: 0"),
        ("run program.py:clash --backend reference", "2 results would be named 'a.b'"),
        ("run program.py:vast --backend reference --output out.npz", "no NumPy dtype holds"),
        ("run program.py:scael", "Did you mean 'scale'?"),
        ("run program.py:bessel --shape x=3", "program.py:8: NumPy's 'i0'"),
        ("doctor --backend cdua", "Did you mean 'cuda'?"),
    ],
)
def test_an_error_is_its_message_alone(line, message):
    result = treadle(line)
    assert result.exit_code == 1
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


SAVE = "run m.onnx --input pixels=x.npy --backend reference --output"


@pytest.mark.parametrize(
    "line", [SAVE, "explain m.onnx --shape pixels=1,3 --backend reference --repeats 0 --html"]
)
def test_an_output_that_cannot_be_written_leaves_the_old_one(line):
    def on_a_full_disk():
        limit_file_size(100)
        assert treadle(f"{line} old").stderr == "error: cannot write old: File too large\n"

    (old := Path("old")).write_text("mine")
    before = set(os.listdir())
    assert in_children(on_a_full_disk) == [0]
    old.chmod(0o444)
    assert "it is read-only" in treadle(f"{line} old").stderr
    assert (old.read_text(), set(os.listdir())) == ("mine", before)


def test_an_output_may_be_a_link_or_a_pipe_and_keeps_its_mode():
    (real := Path("real")).touch(0o600)
    Path("link").symlink_to(real)
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert [treadle(f"{SAVE} {name}").exit_code for name in ("link", "pipe")] == [0, 0]
        for data in (real.read_bytes(), pipe.read()):
            assert np.load(io.BytesIO(data))["file"].shape == (2, 3)
    assert real.stat().st_mode & 0o777 == 0o600


def test_a_refusal_by_the_system_is_a_message_too(monkeypatch):
    monkeypatch.setattr("treadle.cli._run.open_program", lambda name, **_: os.listdir(name))
    assert treadle("run m.onnx").stderr == "error: m.onnx: Not a directory\n"


@pytest.mark.parametrize(("text", "number"), [("0.5", 0.5), ("3", 3), ("-inf", -np.inf)])
def test_run_gives_a_model_a_number(text, number):
    b = Builder()
    onnx.save(b.model(b.Neg(b.input("k", []), output="y")), "k.onnx")
    treadle(f"run k.onnx --input k={text} --output out.npz")
    assert np.load("out.npz")["y"] == -number


def test_a_summary_of_huge_values_does_not_overflow():
    np.save("huge.npy", np.full(4, 1e308))
    result = treadle("run program.py:scale --backend cpu --input x=huge.npy --input k=1.0 --json")
    assert json.loads(result.stdout)["outputs"]["output_0"]["mean"] == 1e308


def test_plugins_lists_passes_with_options_and_owner():
    assert "max_inputs: int = 32" in treadle("plugins").stdout
    listing = json.loads(treadle("plugins --json").stdout)
    assert {"simplify", "fuse", "barriers"} <= {entry["name"] for entry in listing["pass"]}
    assert {entry["owner"] for entry in listing["backend"]} == {"treadle"}
    assert listing["broken"] == {}


def test_clearing_the_cache_spares_other_files(cache):
    treadle("run m.onnx --shape pixels=77,3")
    (cache / "notes.txt").write_text("mine")
    assert json.loads(treadle("cache --json").stdout)["entries"] >= 2
    treadle("cache clear")
    assert os.listdir(cache) == ["notes.txt"]


@pytest.mark.slow
def test_doctor_proves_a_backend_or_gives_the_fix(monkeypatch):
    assert "works" in treadle("doctor --backend cpu").stdout
    monkeypatch.setenv("CC", "no-such-compiler")
    result = treadle("doctor --backend cpu")
    assert result.exit_code == 1
    assert "Install GCC or Clang" in result.stdout


@pytest.mark.slow
def test_doctor_checks_the_very_device_that_is_named():
    assert treadle("doctor --backend cpu:0").exit_code == 0
    result = treadle("doctor --backend cpu:7")
    assert result.exit_code == 1
    assert "has no device '7'" in result.stdout


@pytest.mark.slow
def test_doctor_takes_gpu_as_a_backend():
    result = treadle("doctor --backend gpu --json")
    (row,) = json.loads(result.stdout)
    assert result.exit_code == (0 if row["works"] else 1)
    assert row["works"] or "no GPU is available" in row["detail"]


def test_doctor_names_an_unknown_default_backend(monkeypatch):
    monkeypatch.setenv("TREADLE_BACKEND", "cdua")
    assert "Did you mean 'cuda'?" in treadle("doctor").stderr


@pytest.mark.backend("opencl")
@pytest.mark.slow
def test_doctor_on_opencl_with_and_without_a_driver(monkeypatch, tmp_path):
    assert json.loads(treadle("doctor --backend opencl --json").stdout)[0]["works"]
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-Dint=broken")
    rows = json.loads(treadle("doctor --backend opencl --json").stdout)
    assert all(
        "pocl-opencl-icd" in row["detail"] if not row["works"] else "Portable" not in row["detail"]
        for row in rows
    )


@pytest.mark.slow
def test_a_long_compile_shows_progress_on_a_terminal_only(tmp_path, monkeypatch, cache):
    slow = tmp_path / "slow-cc"
    slow.write_text('#!/bin/sh\ncase "$*" in *-shared*) sleep 1.5;; esac\nexec cc "$@"\n')
    slow.chmod(0o755)
    monkeypatch.setenv("CC", str(slow))
    monkeypatch.setenv("TERM", "xterm")
    command = [sys.executable, "-m", "treadle", "run", "m.onnx", "--shape"]
    screen, terminal = pty.openpty()
    subprocess.run([*command, "pixels=1,3"], stderr=terminal, stdout=subprocess.DEVNULL, check=True)
    os.write(terminal, b".")
    assert b"treadle: " in os.read(screen, 1 << 16)
    assert subprocess.run([*command, "pixels=2,3"], capture_output=True, check=True).stderr == b""


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_run_reads_and_writes_16_bit_floats(dtype):
    np.save("x.npy", np.array([1.5, -2, np.inf], dtype))
    result = treadle("run program.py:scale --backend reference --input x=x.npy --output out.npz")
    assert f"{np.dtype(dtype)}(3,)  min -4  mean -0.5  max 3  (1 not finite)" in result.stdout
    assert np.load("out.npz")["output_0"].view(dtype).tolist() == [3, -4, np.inf]
