"""A forked child works, or says that it cannot, whatever its parent's threads were doing."""

import atexit
import contextlib
import functools
import gc
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from lasting import (
    CPU,
    EMULATOR,
    KINDS,
    PATIENCE,
    afresh,
    check,
    formula,
    in_a_fork,
    make,
    proto,
    refusal,
    rows,
    together,
)

import treadle
from treadle._forks import unlocked_property
from treadle.plugins.cfamily import HostCompiler
from treadle.runtime._compiling import _store


@contextlib.contextmanager
def stopped_in(name, action):
    """Run the block while another thread, which does the action, stands in a function so named."""
    arrived, released, done = threading.Event(), threading.Event(), []

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_qualname == name:
            sys.setprofile(None)
            arrived.set()
            released.wait(PATIENCE)

    def run():
        sys.setprofile(watch)
        try:
            done.append(action())
        finally:
            arrived.set()

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        arrived.wait(PATIENCE)
        assert thread.is_alive()
        assert not done, f"it never came to {name}"
        yield
    finally:
        released.set()
        thread.join(PATIENCE)
    assert done


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", [CPU, EMULATOR])
def test_a_child_can_call_what_another_thread_was_compiling(backend, kind):
    program = make(kind, backend, threads=2)

    def in_the_child():
        assert gc.isenabled()
        check(program, rows(900))

    check(make(kind, backend, threads=2), rows(900))  # the pool has its workers
    with stopped_in("Compiler._load", lambda: check(program)):
        assert not gc.isenabled()
        in_a_fork(in_the_child)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["formula", "Layouts._rewritten", "HostCompiler.run", "prepare"])
def test_a_child_compiles_anew_whatever_step_was_under_way(name, cache):
    shift, x = len(name) + 100, np.asfortranarray(rows(300))
    program = treadle.jit(lambda x: formula(x, shift), backend="cpu")
    with stopped_in(name, lambda: check(program, x, shift)):
        in_a_fork(lambda: check(program, x, shift))


def test_a_child_can_use_the_programs_in_memory_while_their_table_is_locked():
    def hold():
        with _store._loaded_lock():
            formula(0)

    with stopped_in("formula", hold):
        in_a_fork(lambda: check(make("function", "cpu")))


def test_a_child_can_compute_a_property_that_a_thread_was_computing():
    class Lazy:
        @unlocked_property
        def value(self):
            return formula(0)[1]

    with stopped_in("formula", lambda: Lazy().value):
        assert in_a_fork(lambda: Lazy().value) == 1


@pytest.mark.parametrize("backend", [EMULATOR])
def test_a_child_can_launch_on_the_emulator_while_a_thread_was_launching(backend):
    check(program := make("function", backend))
    with stopped_in("_Function.__call__", lambda: check(program)):
        in_a_fork(lambda: check(program))


@pytest.mark.slow
def test_children_work_while_threads_keep_the_pool_busy():
    program, x, over = make("function", "cpu", threads=3), rows(3000), threading.Event()

    def busy():
        while not over.is_set():
            program(x)

    def fork():
        try:
            for _ in range(8):
                in_a_fork(lambda: check(program, x))
        finally:
            over.set()

    check(program, x)
    together(busy, busy, fork)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_lives_on_does_not_hold_up_its_parents_compiler():
    compiler = HostCompiler.find("c")
    with stopped_in("Popen._execute_child", lambda: compiler.build("int x;")):
        if not (child := os.fork()):
            time.sleep(2 * PATIENCE)
            os._exit(0)
    os.kill(child, 9)
    assert os.waitpid(child, 0)[1] == 9


def fork_during_imports_and_a_build(path):
    def watch(frame, event, argument):
        if frame.f_globals.get("__name__") == "treadle.plugins.fuse":
            sys.setprofile(None)
            importing.set()
            time.sleep(0.2)

    importing = threading.Event()
    threading.setprofile(watch)
    (thread := threading.Thread(target=treadle.load, args=[path])).start()
    assert importing.wait(PATIENCE)
    in_a_fork(lambda: check(treadle.load(path, backend="reference")))
    thread.join()
    threading.setprofile(None)
    with stopped_in("HostCompiler.run", lambda: HostCompiler.find("c").build("int x;")):
        if not (child := os.fork()):
            atexit._run_exitfuncs()
            os._exit(0)
        os.waitpid(child, 0)


@pytest.mark.slow
def test_a_fork_waits_for_imports_and_the_childs_exit_spares_a_build(tmp_path):
    Path(path := str(tmp_path / "model.onnx")).write_bytes(proto().SerializeToString())
    afresh(fork_during_imports_and_a_build, path)


@pytest.mark.slow
@pytest.mark.backend("opencl")
@pytest.mark.parametrize("kind", KINDS)
def test_opencl_refuses_a_child_and_goes_on_in_the_parent(kind):
    used, unused = make(kind, "opencl"), make(kind, "opencl", shift=77)
    check(used)

    def refusals():
        programs = used, unused, make(kind, "opencl", shift=78)
        return [refusal(functools.partial(check, program)) for program in programs]

    with stopped_in("_set_sizes", lambda: check(used, rows(11))):  # it holds the kernel's lock
        assert all("after a fork" in message for message in in_a_fork(refusals))
    check(used)


def fork_around_the_start_of_opencl():
    import pyopencl as cl

    from treadle.plugins.opencl import _device

    program = make("function", "opencl")
    in_a_fork(lambda: check(program))
    queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()))
    cl.enqueue_marker(queue).wait()
    _device._ANSWER_SECONDS = 0.2
    assert "after a fork" in in_a_fork(lambda: refusal(lambda: check(program)))


@pytest.mark.slow
@pytest.mark.backend("opencl")
def test_opencl_serves_a_child_until_any_library_in_the_parent_starts_the_driver():
    afresh(fork_around_the_start_of_opencl)


@pytest.mark.slow
@pytest.mark.backend("cuda")
def test_cuda_refuses_a_child(monkeypatch):
    """The driver is never reached, so a device that stands for a GPU serves."""
    from treadle.plugins.cuda import _backend

    gpu = _backend.CudaDevice("sm_80", 0)
    monkeypatch.setattr(_backend, "_gpus", lambda: [gpu])
    actions = [functools.partial(check, make(kind, "cuda")) for kind in KINDS]
    actions += [lambda: gpu.mirror(rows(1), filled=True), lambda: gpu.allocate(1)]
    for message in in_a_fork(lambda: [refusal(action) for action in actions]):
        assert message.startswith("CUDA cannot be used after a fork")
