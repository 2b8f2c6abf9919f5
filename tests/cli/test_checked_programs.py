"""The commands on a program with a check, and with index arithmetic that large sizes overflow."""

import json
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from treadle.cli import main

MESSAGE = 'x is "0" */ %s ??/\n#error größe'
PROGRAM = f"""\
import treadle
from treadle import ops
from treadle.ir import Op

@treadle.op
def shuffled(x):
    moved = ops.view(x, x.shape, lambda at: [at[0] * (2**48 + 1) % x.shape[0]])
    return ops.check(moved, ops.elementwise(Op.NE, moved, 0), {MESSAGE!r})

def function(x):
    return shuffled(x) * 2
"""
DRIVER = """\
#include <stdio.h>
#include "checked.h"

int main(void) {
  checked_model* model;
  float x[5] = {1, 2, 3}, y[5];
  const void* inputs[] = {x};
  void* outputs[] = {y};
  const int64_t with_zero[] = {5}, without[] = {3}, too_long[] = {1 << 20};
  if (checked_create("checked.weights", 1, &model)) return 1;
  if (checked_run(model, too_long, inputs, outputs) != CHECKED_ERROR_SIZES) return 2;
  if (checked_run(model, with_zero, inputs, outputs) != CHECKED_ERROR_CHECK) return 3;
  fputs(checked_error(), stdout);
  if (checked_run(model, without, inputs, outputs) || y[1] != 6) return 4;
  checked_destroy(model);
  return 0;
}
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "checked_program.py").write_text(PROGRAM, encoding="utf-8")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def run(name, *flags):
        words = [name, "checked_program.py:function", "--shape=x=3", *flags]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


@pytest.mark.slow
def test_explain_shows_a_check_and_verify_accepts_it(command):
    assert "check" in command("explain", "--backend=cpu").replace("checked_program", "")
    assert "ok" in command("verify", "--backend=cpu")


@pytest.mark.slow
def test_an_export_fails_with_the_message_and_refuses_sizes_that_overflow(command, tmp_path):
    report = json.loads(command("export", "--name=checked", "--dynamic", "-o", ".", "--json"))
    (tmp_path / "main.c").write_text(DRIVER)
    subprocess.run([*shlex.split(report["build"]), "-Wall", "-Wextra", "-Werror"], check=True)
    assert subprocess.check_output(["./a.out"], encoding="utf-8") == MESSAGE
