"""The commands on programs with host calls."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from treadle.cli import main

LIBRARY = """
#include <stdint.h>
int row_sums(void *const *arrays, const int64_t *extents) {
  const float *x = arrays[0];
  float *y = arrays[1];
  for (int64_t row = 0; row < extents[2]; row++) {
    y[row] = 0;
    for (int64_t k = 0; k < extents[1]; k++) y[row] += x[row * extents[1] + k];
    if (y[row] < 0) return 1;
  }
  return 0;
}
"""
FUNCTIONS = """
import ctypes, numpy as np, treadle
from treadle.ir import HostFunction, TensorType

sort = treadle.op(HostFunction(np.sort, lambda x: x.type))
symbol = ctypes.CDLL("./library.so").row_sums
row_sums = treadle.op(HostFunction(symbol, lambda x: TensorType(x.dtype, x.shape[:1])))

def in_python(x):
    return sort(x * 2) + 1

def in_c(x):
    return row_sums(x * 2) + 1
"""
MAIN = """
#include <stdio.h>
#include "in_c.h"
int main(void) {
  in_c_model* model;
  float x[6] = {1, 2, 3, 4, 5, 6}, y[2];
  const int64_t sizes[] = {2, 3};
  const void* inputs[] = {x};
  void* outputs[] = {y};
  if (in_c_create("in_c.weights", 1, &model) || in_c_run(model, sizes, inputs, outputs)) return 1;
  printf("%g %g\\n", y[0], y[1]);
  x[0] = -99;
  if (in_c_run(model, sizes, inputs, outputs) == IN_C_ERROR_CHECK) puts(in_c_error());
  in_c_destroy(model);
  return 0;
}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("library.c").write_text(LIBRARY)
    Path("hosted.py").write_text(FUNCTIONS)
    subprocess.run(["cc", "-shared", "-fPIC", "library.c", "-o", "library.so"], check=True)

    def run(command, function, *flags, status=0):
        words = [command, f"hosted.py:{function}", "--shape=x=4,9", *flags]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.mark.parametrize(("backend", "copies"), [("cpu", False), ("reference:kernels", True)])
def test_explain_lists_each_host_call(run, backend, copies):
    flags = "in_python", "--backend", backend, "--repeats=2"
    report = json.loads(run("explain", *flags, "--json"))
    (call,) = report["host_calls"]
    assert call["name"].startswith("numpy.sort")
    assert (call["results"], call["copies"], call["on_load"]) == (["float32(4, 9)"], copies, False)
    assert call["seconds"] == report["groups"][1]["seconds"] > 0
    assert [group["reads"] for group in report["groups"]] == [[], [0], [1]]
    assert "Host calls" in run("explain", *flags)


def test_bench_and_verify_take_a_host_call(run):
    assert "Host calls" in run("bench", "in_python", "--repeats=2")
    run("verify", "in_python")


@pytest.mark.slow
def test_tune_takes_the_kernels_around_a_host_call(run, monkeypatch):
    monkeypatch.setenv("TREADLE_TUNING", "tuning.json")
    output = run("tune", "in_python", "--budget=1")
    assert "mul" in output
    assert "sort" not in output


def test_export_refuses_a_python_function_by_name(run):
    assert "the host call numpy.sort" in run("export", "in_python", "-o", ".", status=1)


def test_an_exported_program_calls_a_c_function(run):
    report = json.loads(run("export", "in_c", "-o", ".", "--dynamic", "--json"))
    assert "calls row_sums, which you must link" in Path("in_c.h").read_text()
    Path("main.c").write_text(MAIN)
    strict = "-Wall", "-Wextra", "-Werror"
    subprocess.run([*shlex.split(report["build"]), "library.c", *strict], check=True)
    printed = subprocess.check_output(["./a.out"], text=True)
    assert printed.splitlines() == ["13 31", "the host call row_sums failed"]
