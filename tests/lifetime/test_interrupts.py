"""Ctrl-C at any point of a compile leaves nothing broken."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest
from lasting import EMULATOR, KINDS, OPENCL, SLOW_CPU, afresh, check, make, rows, together

from treadle.pipeline._registry import registry
from treadle.runtime._compiling import _store

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
RUNTIME = ("_collector", "_forks", "_model", "array._jit", "runtime", "plugins.cpu._backend")
RUNTIME += ("plugins.cfamily._loader", "plugins.opencl._device", "plugins.opencl._launch")
RUNTIME += ("plugins.cuda._emulator", "plugins.cuda._launch")


def interrupting(action, is_chosen):
    """Raise `KeyboardInterrupt` at the first chosen one of the points where Python looks for
    signals: the start of a function, and the return from one in C. Gives what reached the caller.
    """

    def watch(frame, event, argument):
        if event in ("call", "c_return") and is_chosen(frame):
            raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return None


def assert_sound(program, shift=1):
    assert gc.isenabled()
    together(lambda: check(program, shift=shift))  # this thread could retake a lock left held


def interrupt_places(kind, backend, modules, stride=1, forget=lambda: None):
    """Once at every `stride`th place in these modules. Gives how many reached the caller."""
    prefixes, seen, count = tuple(f"treadle.{module}" for module in modules), set(), 0

    def is_chosen(frame):
        place = frame.f_code, frame.f_lasti
        if place in seen or not frame.f_globals.get("__name__", "").startswith(prefixes):
            return False
        seen.add(place)
        return len(seen) % stride == 0

    while True:
        program, before = make(kind, backend), len(seen)
        forget()
        # A notebook keeps the last error, and with it the frames that it came through.
        kept = interrupting(lambda: check(program), is_chosen)  # noqa: B023
        if len(seen) == before:
            return count
        count += kept is not None
        assert_sound(program)


def test_interrupts_around_the_collector_and_the_locks():
    assert interrupt_places("model", "reference", ["_collector", "_forks"]) > 5


PLUGIN = """
import os

TREADLE_API = 1

class Struck:
    def __set_name__(self, owner, name):
        if os.environ.pop("STRIKE", None):
            raise KeyboardInterrupt

class Made:
    field = Struck()
"""


def test_a_plugin_whose_import_is_interrupted_is_not_taken_for_broken(site, monkeypatch):
    site("struck", PLUGIN)
    monkeypatch.setenv("STRIKE", "once")
    with pytest.raises(KeyboardInterrupt):
        registry()
    assert not registry().broken


@pytest.mark.parametrize("backend", [SLOW_CPU, OPENCL, EMULATOR])
def test_interrupts_as_weights_are_prepared_and_kernels_launched(backend):
    check(make("model", backend))
    assert interrupt_places("model", backend, RUNTIME, stride=25) > 5


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["cpu", OPENCL, EMULATOR])
def test_interrupts_at_each_place_in_the_runtime(backend, kind):
    """On `cpu` each program also comes from the disk, which on the others takes long to load."""
    check(make(kind, backend))
    if backend == "cpu":
        count = interrupt_places(kind, backend, RUNTIME, forget=_store._loaded.clear)
    else:
        count = interrupt_places(kind, backend, ["runtime._loaded", *RUNTIME[5:]])
    print(count)
    assert count > 20


@pytest.mark.parametrize(
    ("kind", "points"),
    [pytest.param("function", 4, marks=pytest.mark.slow)]
    + [pytest.param(kind, 50, marks=pytest.mark.long) for kind in KINDS],
)
def test_interrupts_spread_over_a_compile_with_empty_caches(kind, points, tmp_path, monkeypatch):
    def interrupted(point):
        _store._loaded.clear()
        monkeypatch.setenv("TREADLE_CACHE_DIR", tempfile.mkdtemp(dir=tmp_path))
        program, clock = make(kind, "cpu"), itertools.count()
        kept = interrupting(lambda: check(program), lambda frame: next(clock) == point)
        return program, kept, next(clock)

    check(make(kind, "cpu"))
    total, count = interrupted(-1)[2], 0
    for k in range(points):
        program, kept, _ = interrupted(total * (2 * k + 1) // (2 * points))
        count += kept is not None
        assert_sound(program)
    print(count)
    assert count > points * 0.7


def interrupt_the_compiler(folder):
    """The compiler here sends the signal itself, and then has a child do the work."""
    os.setpgid(0, pid := os.getpid())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    scratch, script, once = (Path(folder, name) for name in ("scratch", "cc", "once"))
    scratch.mkdir()
    script.write_text(
        f"#!/bin/sh\nif mv {once} {once}.$$ 2>/dev/null; then\n"
        f"  kill -INT $(cat {once}.$$); sleep 0.4\nfi\n"
        f'cc "$@"\nstatus=$?\nexit $status\n'
    )
    script.chmod(0o700)
    os.environ.update(CC=str(script), TMPDIR=str(scratch))
    tempfile.tempdir = None
    # A terminal signals the whole group, which is 0, and `kill` only the process.
    for shift, (kind, target) in enumerate(zip(KINDS * 2, (0, 0, pid, pid), strict=True), 50):
        program = make(kind, "cpu", shift)
        program.lower({"x": rows(1)} if kind == "model" else rows(1))
        once.write_text(str(target))
        with pytest.raises(KeyboardInterrupt):
            check(program, shift=shift)
        deadline = time.monotonic() + (0 if target else 10)  # the signalled take a moment to end
        while (group := running_in(pid)) != [pid]:
            assert time.monotonic() < deadline, group
            time.sleep(0.01)
        assert not list(scratch.glob("treadle*"))
        assert_sound(program, shift)


def running_in(group):
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            state, _, its_group, *_ = (
                Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            )
            found += [int(name)] * (int(its_group) == group and state not in b"ZX")
    return found


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_real_interrupt_leaves_no_compiler_and_no_file(tmp_path):
    afresh(interrupt_the_compiler, str(tmp_path))
