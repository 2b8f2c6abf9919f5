import json
import sys

import onnx
import pytest
from click.testing import CliRunner
from encoder import Builder
from targets import normal

import treadle
from treadle.cli import main
from treadle.explain._work import Work, count_work

PROGRAM = """\
def total(x):
    return x.sum()
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    b = Builder()
    x = b.input("x", ["n", 16])
    for _ in range(2):
        x = b.Relu(b.MatMul(x, normal(16, 16)))
    onnx.save(b.model(x), "m.onnx")
    (tmp_path / "program.py").write_text(PROGRAM)


def bench(line):
    return CliRunner().invoke(main, ["bench", *line.split()], catch_exceptions=False)


@pytest.mark.parametrize("flags", ["", "--dynamic"])
def test_rates_are_the_work_of_all_launches_over_their_time(flags):
    report = json.loads(bench(f"m.onnx --shape x=6,16 --repeats 5 --json {flags}").stdout)
    assert report["calls"] == 5
    times = list(report["call_seconds"].values())
    assert 0 < times[0] < times[-1]
    assert times == sorted(times)
    (kernel,) = report["kernels"]  # the one that packs the weights runs in no call
    assert (kernel["ops"][0], kernel["launches"], kernel["share"]) == ("matmul", 2, 1)
    flops, traffic = 2 * 6 * 16 * 16 + 6 * 16, 4 * (6 * 16 + 16 * 16 + 6 * 16)
    assert kernel["gflops_per_second"] * kernel["seconds"] * 1e9 == pytest.approx(2 * flops)
    assert kernel["gigabytes_per_second"] * kernel["seconds"] * 1e9 == pytest.approx(2 * traffic)


def test_kernels_of_one_group_share_its_rate():
    line = "program.py:total --shape x=1000000 --repeats 3"
    slow, fast = json.loads(bench(f"{line} --json").stdout)["kernels"]
    assert slow["seconds"] >= fast["seconds"]
    assert slow["share"] + fast["share"] == pytest.approx(1)
    assert slow["works_with"] == [fast["number"]]
    seconds = slow["seconds"] + fast["seconds"]
    assert fast["gigabytes_per_second"] * seconds * 1e9 == pytest.approx(4_000_004)
    text = bench(line).stdout
    assert "the median of 3" in text
    assert "the rate is for them together" in text


def test_a_call_with_no_work_has_no_rates():
    report = json.loads(bench("m.onnx --shape x=0,16 --dynamic --repeats 1 --json").stdout)
    assert [(k["seconds"], k["gflops_per_second"]) for k in report["kernels"]] == [(0, None)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--backend reference", "nothing to time"), ("--seconds nan", "a positive number")],
)
def test_what_cannot_be_timed_is_refused(flags, message):
    result = bench(f"m.onnx --shape x=6,16 {flags}")
    assert result.exit_code == 1
    assert message in result.stderr


def test_work_counts_convolutions_and_only_the_rows_that_are_looked_up():
    b = Builder()
    rows = b.Gather(normal(1000, 4, 9), b.input("ids", [2], "int64"))
    model = treadle.load(b.model(b.Conv(rows, normal(500, 4, 3))), backend="reference")
    graph = model.lower({"ids": normal(2).astype("int64")}).graph
    results = 2 * 500 * 7
    read = 2 * 8 + 4 * (2 * 4 * 9 + 500 * 4 * 3)
    assert count_work(graph, {}) == Work(2 * results * 4 * 3, 0, read, 4 * results)
