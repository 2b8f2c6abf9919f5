"""The benchmark of single operations: what it covers, and that it notices a miss."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from treadle.plugins.numpy import SECTIONS

with pytest.MonkeyPatch.context() as patch:
    patch.setattr(sys, "path", [str(Path(__file__).parent.parent / "benchmarks"), *sys.path])
    from operation_cases import Case, cases, measuring, numpy_calls, summary

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of memory")


def test_every_numpy_function_is_timed():
    texts = " ".join(case.text for case in cases(["usual"], 0) if case.peer == "numpy")
    called = {name.removeprefix("np.") for name in re.findall(r"([\w.]+)\(", texts)}
    called |= {name.removeprefix("special.") for name in called}
    names = {name.removeprefix("lib.stride_tricks.") for s in SECTIONS.values() for name in s}
    missing = names - called - set(numpy_calls.UNTIMED.split())
    assert {name for name in missing if not name.endswith(".outer")} == set()


@linux_only
def test_a_wrong_result_fails_its_case(monkeypatch):
    monkeypatch.setattr(measuring._NumPy, "compiled", lambda *_: lambda x: x.sum(1) * 1.001)
    case = Case("numpy", "reductions", "x.sum(axis)", "float32", "wide", 1, "usual", False)
    with pytest.raises(ValueError, match=r"off by 1\.0e-03"):
        measuring.measure(case, "cpu", True)


@linux_only
def test_scratch_is_what_a_call_takes_beyond_its_results():
    _, scratch = measuring._first_call(lambda: np.ones((10, 10**6)).sum(0), [])
    assert 60e6 < scratch < 100e6


def test_the_report_lists_each_miss():
    usual = {"peer": "numpy", "family": "order", "size": "usual", "bytes": 10**7}
    usual |= {"time": 1e-3, "peer_time": 2e-3, "scratch": 0, "peer_scratch": 0}
    records = [
        usual | {"name": "slow", "time": 4e-3},
        usual | {"name": "short", "time": 8e-5, "peer_time": 1e-5},
        usual | {"name": "big", "scratch": 10**8},
        usual | {"name": "big", "size": "large", "time": 0.1, "peer_time": 0.1},
    ]
    table, _, *misses = summary.tables(records).split("\n\n")
    assert table.endswith("| All | 4 | 1.68 | 2.00 | 1 | 1 |")
    assert [miss.rpartition("| ")[2] for miss in misses] == ["slow usual", "big usual", "big"]
