"""Many threads may call, and be the first to call, one function or model."""

import functools
import io
import sys
import threading
import types

import pytest
from lasting import CPU, EMULATOR, KINDS, OPENCL, SLOW_CPU, afresh, check, make, rows, together

import treadle
from treadle import _forks
from treadle.runtime._compiling._parallel import run_jobs


@pytest.fixture(autouse=True)
def _switch_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def hammer(program, counts, repeats):
    def calls(k, count):
        for repeat in range(repeats):
            check(program, rows(count, start=k + repeat))

    together(*(functools.partial(calls, *pair) for pair in enumerate(counts)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", [CPU, OPENCL, EMULATOR])
def test_first_calls_share_one_compile(backend, kind, compiles):
    hammer(make(kind, backend, threads=2), [0, 1, 3, 3, 3, 3, 40, 900], repeats=5)
    assert compiles() == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["reference", SLOW_CPU, EMULATOR])
def test_first_calls_with_several_shapes_specialise_once_and_generalise_once(
    backend, kind, compiles
):
    hammer(make(kind, backend, dynamic=None), [2, 2, 3, 3, 4, 5, 6, 7], repeats=3)
    assert compiles() == 2


def test_two_threads_that_both_make_a_lock_get_the_same_one(monkeypatch):
    both = threading.Barrier(2)

    def make_lock():
        both.wait(60)
        return threading.RLock()

    monkeypatch.setattr(_forks, "threading", types.SimpleNamespace(RLock=make_lock))
    first, second = together(lock := _forks.ProcessLock(), lock)
    assert first is second


def start_in_threads(backend):
    def start(kind):
        check(make(kind, backend))
        return treadle.runtime._selection.select_device(backend)

    devices = together(*(functools.partial(start, kind) for kind in KINDS * 2))
    assert backend != "opencl" or len(set(devices)) == 1, "their memory could not be shared"


def start_late(backend):
    def late():
        threading.main_thread().join()
        check(make("model", backend, shift=2), shift=2)
        print("done")

    start_in_threads(backend)
    threading.Thread(target=late).start()


@pytest.mark.parametrize("backend", [SLOW_CPU, OPENCL])
def test_threads_may_be_the_first_to_use_treadle_and_may_outlast_the_main_one(backend):
    assert afresh(start_late, backend) == "done\n"


def test_a_failed_job_stops_the_rest_once_those_under_way_have_ended():
    both, ended = threading.Barrier(2), []

    def job(k):
        both.wait(60)
        if threading.current_thread() is not caller:
            threading.Event().wait(0.02)
            ended.append(k)
        raise ValueError(k)

    caller = threading.current_thread()
    with pytest.raises(ValueError, match=r"^[01]$"):
        run_jobs(job, range(9), 2)
    assert ended in ([0], [1])


def test_jobs_are_done_even_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    run_jobs((done := []).append, range(5), 3)
    assert done == [0, 1, 2, 3, 4]


def test_a_compile_needs_neither_standard_error_nor_a_thread_for_its_progress(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    (closed := io.StringIO()).close()
    for stream in (None, closed, object(), types.SimpleNamespace(isatty=lambda: True)):
        monkeypatch.setattr(sys, "stderr", stream)
        check(make("function", "reference"))
