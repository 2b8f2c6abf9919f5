"""Memory, mappings, files and threads do not grow with the number of calls or of compiles."""

import gc
import json
import os
import resource
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from lasting import EMULATOR, KINDS, OPENCL, SLOW_CPU, afresh, call, check, make, rows

import treadle
from treadle.runtime._compiling import _store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
LONG = [
    "cpu",
    pytest.param("opencl", marks=pytest.mark.backend("opencl")),
    pytest.param("cuda-emu", marks=pytest.mark.backend("cuda")),
]


def usage():
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "KiB": pages * resource.getpagesize() // 1024,
        "objects": sys.getallocatedblocks(),
        "mappings": len(maps),
        "libraries": len(
            {line.split()[5] for line in maps if "/treadle-" in line and "(deleted)" in line}
        ),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def growth(step, first, last):
    for k in range(first):
        step(k)
    before = usage()
    for k in range(first, last):
        step(k)
    return {name: value - before[name] for name, value in usage().items()}


def over_calls(backend, count):
    """There are more shapes than a program keeps launchers for, and one output is pooled."""
    programs = [make(kind, backend, threads=2) for kind in KINDS]
    inputs = [rows(length) for length in (*range(69), 220)]
    return growth(lambda k: [call(p, inputs[k % 70]) for p in programs], 210, 210 + count)


def over_cycles(backend, first, last):
    """Each cycle has a program of its own, by turns a function and a model."""
    return growth(lambda k: check(make(KINDS[k % 2], backend, shift=k), shift=k), first, last)


def measure_briefly(backend, count):
    _store._PROGRAMS_KEPT = 2
    found = [over_calls(backend, count)]
    if backend != "opencl":  # whose libraries are the driver's
        found.append(over_cycles(backend, 2, 4))
    print(json.dumps(found))


def driver_keeps_kernels_mapped():
    """PoCL 3.1 does so under plain pyopencl too."""
    import pyopencl as cl

    return "PoCL 3." in cl.get_platforms()[0].version


def measure_in_full(backend):
    """The table of the last 128 programs fills up first."""
    print(json.dumps(over_cycles(backend, 150, 500)))


@pytest.mark.parametrize("backend", [SLOW_CPU, OPENCL, EMULATOR])
def test_nothing_grows_with_calls_and_dropped_code_is_unloaded(backend, request):
    count = 10_000 if backend == "cpu" or request.config.getoption("--long") else 700
    calls, *cycles = json.loads(afresh(measure_briefly, backend, count))
    print(calls, cycles)
    assert calls["KiB"] < 1024
    assert calls["objects"] < 1000
    assert calls["mappings"] <= 2
    for grown in (calls, *cycles):
        assert max(grown["libraries"], grown["files"], grown["threads"]) <= 0


@pytest.mark.long
@pytest.mark.parametrize("backend", LONG)
def test_nothing_grows_over_five_hundred_compiles(backend):
    print(grown := json.loads(afresh(measure_in_full, backend)))
    assert grown["objects"] < 20_000
    if backend != "opencl" or not driver_keeps_kernels_mapped():
        assert grown["KiB"] < 8 * 1024
        assert grown["mappings"] <= 10
    assert max(grown["libraries"], grown["files"], grown["threads"]) <= 0


@pytest.mark.parametrize("backend", [SLOW_CPU, EMULATOR])
def test_what_index_algebra_remembers_does_not_pile_up(backend):
    grown = growth(lambda k: make("function", backend, shift=k).lower(rows(3)), 10, 30)
    print(grown)
    assert grown["objects"] < 1500  # each of the 20 compiles makes about a thousand


@pytest.mark.parametrize("kind", KINDS)
def test_a_dropped_program_is_freed(kind):
    check(program := make(kind, "cpu"))
    watched = weakref.ref(program)
    del program
    assert watched() is None


def test_the_tables_of_a_function_and_of_a_model_are_bounded(monkeypatch):
    for name in (
        "plugins.numpy._jit._CALLS_KEPT",
        "plugins.numpy._jit._GRAPHS_KEPT",
        "_model._CALLS_KEPT",
        "runtime._variants._KEYS_KEPT",
        "runtime._variants._PROGRAMS_KEPT",
    ):
        monkeypatch.setattr(f"treadle.{name}", 3)
    function = treadle.jit(lambda x, k: x + k, backend="reference", dynamic=False)
    model = make("model", "reference", dynamic=False)
    for k in [*range(6), 0]:
        np.testing.assert_array_equal(function(rows(1), k), rows(1) + k)
    for k in [*range(6), 0]:
        np.testing.assert_array_equal(function(rows(k), 9), rows(k) + 9)
        check(model, rows(k))
    for table in (function._quick, function._graphs, function._variants._family, model._recent):
        assert table.cache_info().currsize == 3
    for owner in (function, model):
        held = gc.get_referents(owner._variants._family)
        assert max(len(f.variants) for f in held if hasattr(f, "variants")) == 3
