import json

import numpy as np
import pytest
from by_hand import dot8
from targets import normal

import treadle
from treadle import ScheduleError
from treadle import schedule as steps
from treadle.schedule import load_steps

VERSION_1 = """{"version": 1, "steps": [
  {"step": "stage", "stage": "copy", "value": "%0"},
  {"step": "inline", "stage": "copy"},
  {"step": "merge", "stage": "out", "axes": ["i0"], "into": "row"},
  {"step": "split", "stage": "out", "axis": "row", "factor": 4, "outer": "a", "inner": "b"},
  {"step": "bind", "stage": "out", "axis": "a", "to": "group"},
  {"step": "propagate", "stage": "out"},
  {"step": "vectorize", "stage": "out", "axis": "b"},
  {"step": "split", "stage": "reduce0", "axis": "r0", "factor": 8, "outer": "c", "inner": "d"},
  {"step": "reorder", "stage": "reduce0", "axes": ["c", "b"]},
  {"step": "rfactor", "stage": "reduce0", "axes": ["c"], "partial": "p"},
  {"step": "unroll", "stage": "reduce0", "axis": "b"},
  {"step": "tensorize", "stage": "p", "axis": "d", "intrinsic": "dot8"},
  {"step": "compute_at", "stage": "reduce0", "host": "out", "axis": "a", "memory": "private"}
]}
"""


def test_version_1_holds_every_step_and_runs(tmp_path):
    (tmp_path / "old.json").write_text(VERSION_1)
    loaded = load_steps(tmp_path / "old.json", [dot8])
    assert {type(step).__name__ for step in loaded} == {
        name for name in steps.__all__ if hasattr(getattr(steps, name), "_kind")
    }
    x, y = normal(9, 30), normal(9, 30, seed=1)
    compiled = treadle.jit(lambda x, y: (x * y).sum(1)).with_schedule(loaded)
    np.testing.assert_allclose(compiled(x, y), (x * y).sum(1, dtype=float), atol=1e-5)
    compiled.schedule(x, y).save(tmp_path / "new.json")
    assert (tmp_path / "new.json").read_text() == VERSION_1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings_load_the_same(tmp_path, encoding):
    (tmp_path / "s.json").write_text(VERSION_1, encoding, newline="\r\n")
    assert len(load_steps(tmp_path / "s.json", [dot8])) == 13


def document(*records):
    return json.dumps({"version": 1, "steps": records})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "no version"),
        ('{"version": 2}', "has version 2"),
        ('{"version": 1, "version": 1}', "repeated"),
        (VERSION_1, "step 12: it needs the intrinsic 'dot8'"),
        (document({"step": "splt"}), "Did you mean 'split'"),
        (document({"step": "unroll", "stage": "out", "axes": "a"}), "Did you mean 'axis'"),
        (document({"step": "unroll", "stage": "out"}), "lacks its 'axis'"),
        (document({"step": "unroll", "stage": "out", "axis": []}), "must be named"),
        (document({"step": "reorder", "stage": "out", "axes": "ab"}), "list of names"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(ScheduleError, match=message):
        load_steps(tmp_path / "s.json")
