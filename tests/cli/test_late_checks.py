"""The commands on a function that a call traces again, because its inputs fail a check."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import treadle.testing
from treadle.cli import main

PROGRAM = """\
def inverse(x):
    try:
        return x * (1 / int(x.sum()))
    except ZeroDivisionError:
        return x * 0.0

def by_a_float(x, scale):
    try:
        return x * (1 / scale)
    except ZeroDivisionError:
        return x

def unhandled(x):
    return x * (1 / int(x.sum()))

def unused(x):
    1 / int(x.sum())
    return x * 0.25
"""
DRIVER = """\
#include "late.h"

int main(void) {
  late_model* model;
  double x[2] = {1, -1}, y[2];
  const void* inputs[] = {x};
  void* outputs[] = {y};
  if (late_create("late.weights", 1, &model)) return 1;
  if (late_run(model, 0, inputs, outputs) != LATE_ERROR_CHECK) return 2;
  x[1] = 3;
  if (late_run(model, 0, inputs, outputs) || y[0] != 0.25 || y[1] != 0.75) return 3;
  late_destroy(model);
  return 0;
}
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "late_program.py").write_text(PROGRAM)
    np.savez(tmp_path / "x.npz", x=[1.0, -1.0])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def run(name, function, *flags, backend="reference:kernels"):
        words = [name, f"late_program.py:{function}", "--input=x.npz", f"--backend={backend}"]
        return CliRunner().invoke(main, [*words, *flags], catch_exceptions=False)

    return run


@pytest.mark.parametrize("words", [["inverse"], ["by_a_float", "--input=scale=0.0"]])
def test_verify_checks_what_a_call_runs_and_timing_is_refused(command, words):
    result = command("verify", *words)
    assert result.exit_code == 0, result.output
    assert "Not checked: the program that other inputs get" in result.output
    for name in ("bench", "explain"):
        result = command(name, *words)
        assert result.exit_code == 1
        assert "division by zero" in result.output
        assert "cannot be timed" in result.output


def test_verify_gives_pythons_own_error(command):
    result = command("verify", "unhandled")
    assert result.exit_code == 1
    assert "late_program.py:14: ZeroDivisionError" in result.output


def test_a_test_can_verify_the_path_through_a_handler():
    def inverse(x):
        try:
            return x * (1 / int(x.sum()))
        except ZeroDivisionError:
            return x * 2

    x = np.array([1.0, -1.0])
    treadle.testing.verify(inverse, [x], backend="reference")
    with pytest.raises(treadle.testing.MiscompileError):
        treadle.testing.verify(inverse, [x], backend="reference", expect=[x])


@pytest.mark.slow
@pytest.mark.parametrize("function", ["inverse", "unused"])
def test_an_export_fails_where_python_would_raise(command, tmp_path, function):
    result = command("export", function, "--name=late", "-o", ".", "--json", backend="cpu")
    (tmp_path / "main.c").write_text(DRIVER)
    subprocess.run(shlex.split(json.loads(result.output)["build"]), check=True)
    assert subprocess.run(["./a.out"], check=False).returncode == 0
