"""`treadle verify` keeps to its time. The clock stands still until a test makes it jump."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from diagnosis import faulty
from encoder import feeds

from treadle.cli import main
from treadle.diagnosis._budget import Budget, Listener, OutOfTimeError
from treadle.diagnosis._isolation import CrashError, in_a_child, in_a_thread
from treadle.pipeline._registry import registry

PROGRAM = """
import numpy as np
print("a word from the program")
def layer(x):
    return np.cumsum(np.cumsum(x, 0) - x * x, 1)
"""
SCHEDULER = "scheduler 'subtractions' from stranger"
FAULTY = "schedulers: [subtractions, default]\nremove: [fuse]"


def end_the_time():
    """Through a file, since a trial runs in another process."""
    Path("late").touch()


def hang(*_):
    end_the_time()
    threading.Event().wait()


@pytest.fixture(autouse=True)
def clock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("treadle.diagnosis._budget", "treadle.cli._status"):
        monkeypatch.setattr(f"{module}.monotonic", lambda: 60.0 * Path("late").exists())


@pytest.fixture
def verify(site):
    site("stranger", Path(faulty.__file__).read_text())
    Path("program.py").write_text(PROGRAM)

    def run(pipeline, *flags, backend="reference:kernels"):
        Path("mine.yaml").write_text(f"version: 1\n{pipeline}\n")
        line = f"verify program.py:layer --shape x=2,3 --pipeline mine.yaml --backend {backend}"
        result = CliRunner().invoke(main, [*line.split(), "--json", *flags], catch_exceptions=False)
        return result, json.loads(result.stdout)

    return run


@pytest.fixture
def time_ends_at(monkeypatch):
    def arrange(words):
        def tick(listener):
            if words in listener.activity:
                end_the_time()

        step = Listener.step
        monkeypatch.setattr(Listener, "step", lambda self, text: (step(self, text), tick(self)))

    return arrange


def test_a_pass_that_hangs_is_cut_off_and_nothing_is_claimed(verify, monkeypatch):
    monkeypatch.setattr(registry().find("pass", "fuse").item, "run", hang)
    result, found = verify("", "--seconds", "30")
    assert (result.exit_code, found["ok"], found["timed_out"]) == (3, False, True)
    assert found["message"].endswith("Running the graph passes: pass 'fuse' from treadle")
    assert "[60 s] Running the graph passes" in result.stderr


def test_by_default_the_checks_of_a_right_program_are_not_cut_off(verify, monkeypatch):
    ticks = iter(range(0, 10**9, 1000))
    monkeypatch.setattr("treadle.diagnosis._budget.monotonic", lambda: next(ticks))
    result, found = verify("")
    assert (result.exit_code, found["ok"], found["timed_out"]) == (0, True, False)


@pytest.mark.parametrize(
    ("stage", "culprit", "doubt", "is_shrunk"),
    [
        ("Trying group 1", "a step after the graph passes", "the culprit was found", False),
        ("Trying the wrong group", SCHEDULER, "the later passes and the backend were", False),
        ("Trying random inputs", SCHEDULER, "backend 'reference' from treadle was", True),
    ],
)
def test_the_best_verdict_is_given_when_time_is_up(
    verify, time_ends_at, stage, culprit, doubt, is_shrunk
):
    time_ends_at(stage)
    result, found = verify(FAULTY, "--seconds", "30")
    assert (result.exit_code, found["culprit"], found["timed_out"]) == (1, culprit, True)
    assert f"The time ran out before {doubt}" in found["message"]
    assert (found["shrunk_ops"] < found["ops"]) == is_shrunk
    assert Path(found["reproducer"]).exists()


def test_a_slow_interpreter_does_not_keep_the_scheduler_from_being_named(verify, monkeypatch):
    monkeypatch.setattr("treadle.plugins.reference._backend.interpret", hang)
    result, found = verify(FAULTY, "--seconds", "30", backend="cpu")
    assert (found["culprit"], found["shrunk_ops"], found["timed_out"]) == (SCHEDULER, 1, True)
    assert result.stderr.index("Found a mismatch: output 0") < result.stderr.index("[60 s] Suspect")


@pytest.mark.slow
@pytest.mark.download
def test_a_scheduler_is_named_in_minilm_without_the_interpreter(verify, minilm, monkeypatch):
    monkeypatch.setattr("treadle.plugins.reference._backend.interpret", hang)
    np.savez("tokens.npz", **feeds(1, 16, 30522))
    Path("mine.yaml").write_text(f"version: 1\n{FAULTY}\n")
    flags = "--input tokens.npz --pipeline mine.yaml --seconds 30 --json".split()
    result = CliRunner().invoke(main, ["verify", str(minilm / "onnx/model.onnx"), *flags])
    found = json.loads(result.stdout)
    assert (found["culprit"], found["shrunk_ops"]) == (SCHEDULER, 1)


def test_a_mismatch_is_announced_before_its_cause_is_looked_for(verify, monkeypatch):
    heard = []
    monkeypatch.setattr(Listener, "stage", lambda _, text: heard.append(text))
    monkeypatch.setattr("treadle.cli._status._Status.mismatch", lambda *_: heard.append("found"))
    _, found = verify("insert: [{pass: swap, after: simplify}]", "--seconds", "0")
    assert heard[-3:] == ["Running the graph passes", "found", "Looking for the culprit"]
    assert (found["culprit"], found["shrunk_ops"]) == ("pass 'swap' from stranger", found["ops"])


def test_a_trial_that_is_cut_off_leaves_no_process_and_no_file():
    reading, writing = os.pipe()

    def work(report):
        subprocess.Popen(["sleep", "1000"], pass_fds=[writing])
        Path("folder").write_text(os.environ["TMPDIR"])
        Path(os.environ["TMPDIR"], "half-built.c").touch()
        hang()

    with pytest.raises(OutOfTimeError):
        in_a_child(Budget().at_most(30), work)
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert pipe.read() == b""  # it ends only once all who held it are gone
    assert not Path(Path("folder").read_text()).exists()


def test_a_trial_that_exits_is_a_crash():
    with pytest.raises(CrashError, match="exits with status 7"):
        in_a_child(Budget(), lambda _: os._exit(7))


def test_a_trial_on_a_driver_is_left_behind_when_time_is_up():
    release, threads = threading.Event(), []

    def work(report):
        threads.append(threading.current_thread())
        end_the_time()
        release.wait()

    assert in_a_thread(Budget().at_most(30), lambda _: "answer") == "answer"
    with pytest.raises(OutOfTimeError):
        in_a_thread(Budget().at_most(30), work)
    release.set()
    threads[0].join()


@pytest.mark.slow
@pytest.mark.backend("opencl")
def test_the_command_ends_though_an_opencl_kernel_does_not():
    Path("program.py").write_text("def f(x): return -x")
    script = """
import attrs, treadle.diagnosis._budget as budget
from treadle.cli import main
from treadle.runtime._selection import select_device
cls = type(select_device("opencl"))
emit, step, now = cls.emit, budget.Listener.step, [0]
def endless(*arguments):
    source = emit(*arguments)
    loop = "{\\nfor (volatile int spin = 1; spin;);\\n"
    return attrs.evolve(source, text=source.text.replace("{\\n", loop, 1))
def tick(self, text):
    step(self, text)
    now[0] += 60 if text.startswith("running on") else 0
cls.emit, budget.Listener.step, budget.monotonic = endless, tick, lambda: now[0]
main("verify program.py:f --shape x=3 --backend opencl --seconds 30".split())
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout[:9]) == (3, "undecided")
    assert "running on opencl" in done.stdout
