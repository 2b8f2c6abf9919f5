"""`treadle tune`, from the command line to a compile that uses its winner."""

import contextlib
import itertools
import json
import os
import pty
import runpy
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import attrs
import numpy as np
import pytest
from click.testing import CliRunner
from targets import normal

import treadle
from treadle.cli import main
from treadle.pipeline._config import load_pipeline
from treadle.runtime._compiling._tuning_file import format_winners
from treadle.testing import MiscompileError

PROGRAM = """\
import numpy as np

def increment(x):
    return x + 1

def look_up(table, ids):
    return np.log(table[ids - 1000])

def layers(x, w):
    return np.tanh(np.tanh(x @ w) @ w)[0].cumsum()
"""
STRANGER = "program.py:increment --shape x=64 --pipeline p.yaml --tuning t.json --threads 1"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("TREADLE_TUNING")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("STRANGER_LOG", str(tmp_path / "log"))
    Path("program.py").write_text(PROGRAM)


@pytest.fixture
def offer(site, folder):
    """Install the plugin, and have it offer these after its first guess."""
    site("stranger", Path(__file__).with_name("stranger.py").read_text())
    os.utime("stranger.py", (0, 0))  # source that is newer than the process would have no key
    entry = "{{scheduler: stranger, options: {{kinds: [{}]}}}}"
    return lambda kinds: Path("p.yaml").write_text(
        f"version: 1\nschedulers: [{entry.format(kinds)}]"
    )


def invoke(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def tune(line):
    result = invoke(f"tune {line} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["groups"]


def statuses(group):
    return [trial["status"] for trial in group["trials"]]


def built():
    """The kind, process and time of each candidate that the plugin has built, but the first."""
    lines = Path("log").read_text().splitlines() if Path("log").exists() else []
    return [line.split() for line in lines if not line.startswith("slow ")]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_a_winner_is_found_among_bad_candidates_and_later_compiles_use_it(offer, monkeypatch):
    offer("lazy, crashes, slower, quick")
    x = normal(64)
    before = treadle.jit(lambda x: x + 1, pipeline="p.yaml").lower(x)
    (group,) = tune(STRANGER)
    assert statuses(group) == ["wrong", "crashed", "no gain", "faster"]
    assert group["trials"][-1]["checked_against"] == "reference"
    assert group["winner"] == {"scheduler": "stranger/stranger", "parameters": {"kind": "quick"}}
    assert str(os.getpid()) not in [process for _, process, _ in built()]

    again = invoke(f"tune {STRANGER}").stdout
    assert len(built()) == 4
    assert "4 from earlier searches" in again
    assert "kind=crashes: crashed: its process ended (Segmentation fault" in again

    assert "stranger (tuned)" in invoke(f"explain {STRANGER} --repeats 0").stdout
    monkeypatch.setenv("TREADLE_TUNING", "t.json")
    tuned = treadle.jit(lambda x: x + 1, pipeline="p.yaml")
    after = tuned.lower(x)
    assert before.kernels[0].tuned is None
    assert after.kernels[0].tuned == "stranger/stranger kind=quick"
    assert after.key != before.key
    assert after.kernels[0].source != before.kernels[0].source
    np.testing.assert_array_equal(tuned(x), x + 1)


@pytest.mark.slow
def test_verify_blames_a_wrong_winner_and_its_reproducer_carries_it(offer, monkeypatch):
    offer("wrong")
    Path("p.yaml").write_text(Path("p.yaml").read_text().replace("rs: [", "rs: [elementwise, "))
    with monkeypatch.context() as patch:  # as if it had been right when it was tuned
        wrong = {"scheduler": "stranger/stranger", "parameters": {"kind": "wrong"}}

        def run(search, runners, budget):
            winner = attrs.evolve(search.studies[0].target.untuned, candidate=wrong)
            other = attrs.evolve(winner, types="of another program")
            Path("t.json").write_text(format_winners([winner, other]))

        patch.setattr("treadle.cli._tune._run", run)
        tune(STRANGER)
    found = json.loads(invoke(f"verify {STRANGER} --seconds 0 --json").stdout)
    assert found["culprit"] == "scheduler 'stranger' from stranger"
    assert "t.json has winners for it: stranger/stranger kind=wrong" in found["message"]
    assert "another program" not in Path("reproducer.py").read_text()
    Path("t.json").unlink()
    monkeypatch.setenv("TREADLE_TUNING", "none")
    with pytest.raises(MiscompileError, match="kind=wrong"):
        runpy.run_path("reproducer.py")


def test_a_restart_that_is_cut_short_does_not_advise_another():
    flags = "--shape x=4 --tuning t.json --backend reference:kernels --budget 1e-9 --restart"
    assert "without --restart goes on" in invoke(f"tune program.py:increment {flags}").stdout


@slow
def test_failures_are_survived_and_a_stale_winner_is_replaced(offer, monkeypatch):
    offer("steps, hangs, raises, wrong, ends")
    (group,) = tune(f"{STRANGER} --timeout 4")
    assert statuses(group) == ["faster", "hung", "failed", "wrong"]
    assert "no such tile" in group["trials"][2]["detail"]
    assert "no more" in group["problems"][0]
    assert group["winner"]["steps"] == []

    offer("kernels0")
    with pytest.warns(UserWarning, match="t.json: .* no longer applies: .* does not offer it"):
        assert invoke(f"run {STRANGER}").exit_code == 0
    monkeypatch.setattr("treadle.tuning._local.REFERENCE_SECONDS", 0)
    (group,) = tune(STRANGER)
    assert group["trials"][0]["checked_against"] == "first guess"
    (stored,) = json.loads(Path("t.json").read_text())["winners"]
    assert stored["candidate"].keys() == {"scheduler", "kernels"}
    assert "stranger (tuned)" in invoke(f"explain {STRANGER} --repeats 0").stdout


@slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_loses_no_trial_and_leaves_no_process(offer, stop):
    offer("quick, waits")
    Path("wait").touch()
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "treadle", "tune", *STRANGER.split()]
    options = {"stdout": subprocess.PIPE, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    # A job that a shell starts in the background inherits an ignored SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, **options) as tuner:
        os.close(terminal)  # or a tuner that fails would leave this waiting
        shown = b""
        while b"1 trials, 1 winners" not in shown:
            shown += os.read(screen, 4096)
        until(lambda: len(built()) == 2)
        tuner.send_signal(stop)
        assert (b"Interrupted" in tuner.stdout.read()) == (stop == signal.SIGINT)
    os.close(screen)
    ask = ["ps", "-o", "stat=", "-p", built()[-1][1]]
    status = Path(f"/proc/{built()[-1][1]}/stat")

    def is_gone():
        if sys.platform != "linux":
            return subprocess.run(ask, capture_output=True).stdout.strip()[:1] in (b"", b"Z")
        with contextlib.suppress(OSError):
            return ") Z" in status.read_text()
        return True

    until(is_gone)
    assert "quick" in Path("t.json").read_text()
    Path("wait").unlink()
    with open("t.json.trials", "a") as journal:
        journal.write('{"version": 1, "cont')
    # Not in this process: it has changed a variable that the plugin reads, so its key is another.
    (group,) = json.loads(subprocess.check_output([*command, "--json"]))["groups"]
    assert (group["resumed"], len(group["trials"])) == (1, 2)
    assert [kind for kind, *_ in built()] == ["quick", "waits", "waits"]


@slow
def test_groups_are_distinct_and_ordered_and_the_default_file_is_outside_the_cache(monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: Path("data", name))
    result = invoke(
        "tune program.py:layers --shape x=99,200 --shape w=200,200 --budget 0.01 --json"
    )
    report = json.loads(result.stdout)
    assert [(g["ops"], g["count"]) for g in report["groups"]] == [("matmul tanh", 2), ("scan", 1)]
    assert not report["complete"]
    assert Path("data/treadle/tuning.json").samefile(report["file"])


@slow
def test_a_group_that_no_made_up_index_suits_gets_the_programs_own():
    np.save("table.npy", np.abs(normal(5)))
    np.save("ids.npy", np.arange(1000, 1005))
    Path("p.yaml").write_text("version: 1\nschedulers: [elementwise]\ndevice_class: gpu")
    flags = "--input table=table.npy --input ids=ids.npy --tuning t.json --dynamic"
    (group,) = tune(f"program.py:look_up {flags} --pipeline p.yaml --backend reference:kernels")
    assert not group["problems"]
    assert len(group["trials"]) == group["alternatives"] > 1
    assert set(statuses(group)) <= {"faster", "no gain", "undecided"}


@slow
def test_a_cluster_shares_the_trials_and_its_workers_take_turns(offer, monkeypatch):
    distributed = pytest.importorskip("distributed")
    from treadle.tuning import _cluster, _local

    turns, real_turn, real_open = [], _local.turn, _cluster.LocalRunner

    @contextlib.contextmanager
    def timed(*arguments):
        with real_turn(*arguments) as came:
            start = time.monotonic()
            yield came
            turns.append((start, time.monotonic()))

    def third_has_no_device(setup, count=itertools.count()):  # noqa: B008
        if next(count) == 2:
            raise treadle.BackendError("no driver")
        return real_open(setup)

    monkeypatch.setattr(_local, "turn", timed)
    monkeypatch.setattr(_cluster, "LocalRunner", third_has_no_device)
    offer("quick, crashes, kernels100, slower")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=3, processes=False, **options) as cluster:
        result = invoke(f"tune {STRANGER} --cluster {cluster.scheduler_address} --json")
        monkeypatch.setattr(_cluster, "_title", lambda backend: backend)  # no two are alike
        refused = invoke(f"tune {STRANGER} --cluster {cluster.scheduler_address}")
    (group,) = json.loads(result.stdout)["groups"]
    assert sorted(statuses(group)) == ["crashed", "faster", "faster", "no gain"]
    assert len({trial["worker"] for trial in group["trials"]}) == 2
    assert "leaving out the worker" in result.stderr
    assert len(turns) == 4
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(turns)))
    assert "error: no worker at" in refused.stderr


@pytest.mark.parametrize(("threads", "is_taken"), [(8, False), (4, True)])
def test_a_worker_with_too_few_cores_is_left_out(threads, is_taken, monkeypatch):
    from treadle.tuning import _cluster, _jobs

    def run(function, *arguments, workers):
        monkeypatch.setattr(_cluster, "available_cores", lambda: 4)
        return {"worker": function(*arguments)}

    monkeypatch.setattr(_cluster, "available_cores", lambda: 8)
    monkeypatch.setattr(_cluster, "_runners", {})
    runner = _cluster._RemoteRunner(types.SimpleNamespace(run=run), "worker")
    refusal = runner.open(_jobs.Setup("cpu", load_pipeline("default"), threads, 1, 0))
    assert refusal == (None if is_taken else "a trial would run on 4 of its cores, and on 8 here")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tuning none", "name one with --tuning FILE"),
        ("--tuning program.py", "the tuning file program.py is not valid JSON"),
        ("--tuning program.py/t.json", "cannot write the tuning file program.py/t.json"),
        ("--tuning /proc/t.json", "cannot write the tuning file /proc/t.json"),
        ("--tuning t.json --backend reference", "there is nothing to tune"),
        ("--tuning t.json --budget nan", "must be finite"),
        ("--tuning t.json --cluster anywhere", "pip install '.[cluster]'"),
    ],
)
def test_a_bad_request_is_refused_and_harms_nothing(flags, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    result = invoke(f"tune program.py:increment --shape x=4 {flags}")
    assert result.exit_code == 1
    assert message in result.stderr
    assert Path("program.py").read_text() == PROGRAM
