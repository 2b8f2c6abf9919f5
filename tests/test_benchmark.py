"""The benchmark's statistics, verdicts and tables, and what it does when an engine fails."""

import contextlib
import math
import os
import signal
import sys
import types
from pathlib import Path

import numpy as np
import pytest

with pytest.MonkeyPatch.context() as patch:  # its modules have common names
    patch.setattr(sys, "path", [str(Path(__file__).parent.parent / "benchmarks"), *sys.path])
    import cases
    import figures
    import goals
    import measure
    import report
    import run
    import scientific
    import suites
    import turns
    import worker as serving


def timed(**rounds):
    return {engine.replace("_", "-"): {"rounds": list(times)} for engine, times in rounds.items()}


def start(load, imported=0.0, peak=300e6):
    times = {"load_seconds": load, "import_seconds": imported}
    return times | {"peak_bytes": peak, "import_bytes": 100e6, "compiles": 0}


def results(found, backend="cpu"):
    return {v.target: (round(v.value, 2), v.result) for v in goals.verdicts(found, [backend])}


def test_a_ratio_pairs_the_rounds_so_that_drift_cancels():
    records = timed(cpu=[1, 2, 1, 4, 9], onnxruntime=[2, 4, 2, 8, 1])
    assert figures.ratio(records, "cpu", "onnxruntime") == (0.5, 0.5, 0.5)
    assert figures.time(records, "cpu") == (2, 1, 4)


def test_a_call_that_outlasts_its_turn_is_still_timed_warm(monkeypatch):
    costs, spent = [9, 2], []
    monkeypatch.setattr(serving, "time", types.SimpleNamespace(perf_counter=lambda: sum(spent)))
    assert serving.time_calls(lambda: spent.append(costs.pop(0)), 1) == 2


def test_an_engine_that_failed_has_no_figures():
    records = timed(cpu=[1], onnxruntime=[2], torch=[3])
    records["onnxruntime"]["failure"] = "wrong outputs"
    assert figures.fastest_peer(records) == "torch"
    assert figures.ratio(records, "cpu", "onnxruntime") is None
    assert "| failed " in report.suite_tables("kernels", {"softmax": records}, ["cpu"])


@pytest.mark.parametrize(
    ("got", "error"),
    [
        ([[3, 4], [0]], 0),
        ([[3, 5], [0]], 0.2),
        ([[3, 4], [1e-9]], math.inf),
        ([[3, math.nan], [0]], math.inf),
        ([[[3, 4]], [0]], math.inf),
        ([[3, 4]], math.inf),
    ],
)
def test_the_error_is_that_of_the_worst_output(got, error):
    expected = [np.float32([3, 4]), np.float32([0])]
    assert figures.relative_error([np.float32(x) for x in got], expected) == error


@pytest.mark.parametrize(("flops", "bound", "share"), [(6e9, "FMA", 0.6), (1e9, "memory", 0.2)])
def test_the_limit_is_the_longer_bound_at_the_best_rates(flops, bound, share):
    rates = [(100e9, 0.05), (50e9, 0.02)]
    rounds = [{"flops_per_second": rate, "seconds_to_move": time} for rate, time in rates]
    records = timed(cpu=[0.1]) | {
        "limit": {"rounds": rounds, "work": {"flops": flops, "bytes": 1e8}}
    }
    assert figures.limit(records).bound == bound
    assert figures.share(records, "cpu") == pytest.approx(share)


def test_models_are_judged_by_their_mean_and_by_the_worst():
    mean, each = "Models over ONNX Runtime, geometric mean", "Each model over ONNX Runtime"
    ratios = dict(zip(goals.MODELS, [0.5, 0.5, 1, 1, 2], strict=True))
    rows = {name: timed(cpu=[r], opencl=[r], onnxruntime=[1]) for name, r in ratios.items()}
    rows["mine.onnx"] = timed(cpu=[100], onnxruntime=[1])
    assert results({"models": rows}) == {mean: (0.87, "met"), each: (2, "missed")}
    assert results({"models": rows}, "opencl") == {mean: (0.87, "met"), each: (2, "reported")}
    del rows["minilm"]
    assert results({"models": rows}) == {mean: (1, "incomplete"), each: (2, "missed")}
    del rows["whisper-tiny"]
    assert results({"models": rows})[each] == (1, "incomplete")


def test_a_kernel_is_judged_only_against_all_three_peers():
    rows = {n: timed(cpu=[2], onnxruntime=[4], torch=[8], inductor=[1]) for n in suites.PRODUCTS}
    assert [*results({"kernels": rows}).values()] == [(2, "missed")]
    for records in rows.values():
        del records["inductor"]
    assert results({"kernels": rows}) == {}


def test_starts_are_judged_without_imports_and_shown_both_ways():
    records = {
        "cpu": {"cold": start(4, 1), "warm": [start(t, 1) for t in (3, 0.9, 0.1)]},
        "onnxruntime": {"cold": start(1), "warm": [start(0.3)]},
        "inductor": {"cold": start(10, 5)},
    }
    assert results({"models": dict.fromkeys(goals.MODELS, records)}) == {
        "Each cold start over Inductor's": (0.4, "met"),
        "Each warm start over ONNX Runtime's": (3, "missed"),
    }
    text = report.suite_tables("models", {"minilm": records}, ["cpu"])
    assert (
        text.index("4.00, 0.900")
        < text.index("with the engine's import")
        < text.index("5.00, 1.90")
    )


def test_quadratic_growth_is_told_from_linear():
    rows = {
        name: {"cpu": {"cold": start(ops**2 / 1e6, peak=100e6 + ops * 1e4)}}
        for name, ops in suites.CHAINS.items()
    }
    assert [*results({"scaling": rows}).values()] == [(2, "missed"), (1, "met")]


def test_programs_are_judged_against_numpy_and_the_fastest_of_all_their_peers():
    def records(cpu, first):
        found = timed(cpu=[cpu], numpy=[16], numba=[8], numba_parallel=[4], jax=[5])
        found["cpu"]["cold"] = start(first)
        return found

    rows = {name: records(2, 1) for name in scientific.PROGRAMS} | {"sobel": records(32, 11)}
    assert [*results({"programs": rows}).values()] == [
        (7.57, "met"),
        (0.5, "missed"),
        (0.49, "met"),  # 0.5 of parallel Numba's time, or 0.4 of JAX's where that does not count
        (1, "met"),
        (11, "missed"),
    ]
    assert results({"programs": rows}, "opencl") == results({"small-programs": rows}) == {}
    text = " ".join(report.suite_tables("programs", rows, ["cpu"]).split())
    assert "| sobel | 16000 | 0.500 | 4.00 | 3.20 | 8.00 | 11.0 |" in text
    rows["sobel"]["numba"]["failure"] = "wrong outputs"
    assert [*results({"programs": rows}).values()][2][1] == "incomplete"


@pytest.mark.parametrize(
    ("got", "fault"),
    [
        ([np.float64([1, 1e-8]), np.int64(7)], "output 0 is 1.0e-08 away"),
        ([np.float64([1, math.nan]), np.int64(7)], "output 0 is nan away"),
        ([np.float32([1, 0]), np.int64(7)], r"output 0 is float32\[2\] where"),
        ([np.float64([1, 1e-12]), np.int64(8)], "output 1 differs"),
        ([np.float64([1, 0])], "it has 1 outputs"),
    ],
)
def test_a_programs_outputs_must_be_numpys(got, fault):
    with pytest.raises(ValueError, match=fault):
        scientific.agreement(got, [np.float64([1, 0]), np.int64(7)])


def test_each_timed_call_starts_from_the_same_arguments():
    seen = []

    def double(x):
        seen.append(x[0])
        x *= 2

    engine = serving.Engine("numpy", 1, "cpu")
    first = engine.start(cases.Case({"x": np.ones(1)}, function=double, writes=("x",)))
    assert first["outputs"] == [2]
    engine.turn(1e-3)
    assert engine.outputs() == [2]
    assert set(seen) == {1}


def test_numbers_have_three_digits():
    values = 0.0012345, 0.9996, 12.34, 1234.5
    assert [report.number(value) for value in values] == ["0.00123", "1.00", "12.3", "1234"]


def test_engines_are_left_out_by_each_option_and_a_slip_is_refused(monkeypatch):
    def chosen(line):
        return run.choose_engines(run.make_parser().parse_args(line.split()))

    monkeypatch.setattr(run, "describe", lambda backend: "a GPU")
    assert chosen("--without opencl")[0] == "cuda"
    found = chosen("--without opencl --without cuda inductor torch-treadle numba-parallel")
    assert found == ("cpu", ["cpu", "onnxruntime", "torch", "numpy", "numba", "jax"])
    for slip in ("--without inducter", "--seconds inf"):
        with pytest.raises(SystemExit):
            chosen(slip)


def test_a_users_settings_do_not_reach_the_engines(monkeypatch):
    for name in ("BACKEND", "TUNING", "THREADS"):
        monkeypatch.setenv(f"TREADLE_{name}", "mine")
    assert "mine" not in turns.environment(1, None).values()


def test_a_failing_engine_loses_no_other_result(tmp_path):
    case = cases.Case({"x": np.ones(4)}, "numpy", function=cases.scale_and_shift)
    bench = measure.Bench(measure.Method(3, 1e-3), 1, "cpu", tmp_path / "log")
    with contextlib.closing(bench):
        records = bench.measure(case, ["absent", "numpy"])
        assert "absent" in records["absent"]["failure"]
        assert (len(records["numpy"]["rounds"]), records["numpy"]["error"]) == (3, 0)
        changing = cases.Case({"n": 4}, "numpy", function=np.random.default_rng().random)
        assert "away from those of numpy" in bench.measure(changing, ["numpy"])["numpy"]["failure"]
    assert report.failures({"suites": {"odd": {"a": records}}})[0].startswith("odd, a: absent: ")


def test_a_worker_is_stopped_between_turns_and_its_crash_is_reported(tmp_path):
    with contextlib.closing(turns.Worker("numpy", 1, "cpu", tmp_path / "log")) as worker:
        (pid,) = worker.ask("start", cases.Case({}, function=os.getpid), True)["outputs"]
        assert os.WIFSTOPPED(os.waitpid(int(pid), os.WUNTRACED)[1])
        assert worker.ask("start_spare")["outputs"] != [pid]
        with pytest.raises(turns.EngineError, match="status 3"):
            worker.ask("start", cases.Case({"status": 3}, function=os._exit))


def test_a_worker_that_hangs_is_ended(tmp_path):
    with contextlib.closing(turns.Worker("numpy", 1, "cpu", tmp_path / "log")) as worker:
        worker.allow(0.1)
        with pytest.raises(turns.EngineError, match=r"not done in 0\.1 s"):
            worker.ask("start", cases.Case({}, function=signal.pause))
        assert not worker.alive
