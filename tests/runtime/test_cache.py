"""What the cache serves to a compile, and what it must not."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from children import FORK, in_children, limit_file_size
from encoder import Builder, encoder, feeds
from targets import normal

import treadle
from treadle.plugins.cfamily import open_library, processor
from treadle.plugins.cpu._backend import CpuDevice
from treadle.plugins.cpu._toolchain import find_compiler
from treadle.runtime import _cache
from treadle.runtime._compiling import _store
from treadle.runtime._compiling._lowered import binary_key
from treadle.runtime._selection import select_device

SCRIPT = """
import logging, sys, numpy as np, treadle
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("treadle").setLevel(logging.INFO)
for K in map(int, sys.argv[2:]):
    print(treadle.jit(lambda x: x + K, backend=sys.argv[1], dynamic=True)(np.ones(2)))
"""
K = 0


def run(backend, *constants):
    command = [sys.executable, "-c", SCRIPT, backend, *map(str, constants)]
    return subprocess.check_output(command, text=True).splitlines()


@pytest.fixture
def call(cache, caplog):
    """Compile and run as a new process would, and count the modules that were built."""

    def call():
        _store._loaded.clear()
        caplog.clear()
        with caplog.at_level(logging.INFO, "treadle"):
            assert treadle.jit(lambda x: x + K)(np.float32(19.25)) == 19.25 + K
        return sum("building" in message for message in caplog.messages)

    return call


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("opencl", marks=pytest.mark.backend("opencl"))]
)
def test_a_second_process_compiles_only_what_has_changed(cache, backend):
    assert any("building" in line for line in run(backend, 1))
    first, *work, second = run(backend, 1, 2)
    assert (first, second) == ("[2. 2.]", "[3. 3.]")
    assert any("building" in line for line in work)


def test_a_changed_global_is_another_program(call, cache, monkeypatch):
    assert call() == 1
    files = sorted(cache.iterdir())
    assert call() == 0
    assert sorted(cache.iterdir()) == files
    monkeypatch.setitem(globals(), "K", 2)
    assert call() == 1


def test_damaged_entries_are_rebuilt(call, cache):
    call()
    for file in cache.iterdir():
        file.write_bytes(file.read_bytes()[:-100])
    assert [call(), call()] == [1, 0]


@pytest.mark.parametrize("payload", [b"no pickle", b"\x80\x04", b"cno_such_module\nProgram\n."])
def test_a_program_that_cannot_be_unpickled_is_compiled_again(call, cache, caplog, payload):
    call()
    ((key, _),) = _store._loaded
    _cache.write_entry(key, payload)  # with a right checksum
    call()
    assert "cannot be read" in caplog.text
    call()
    assert "cannot be read" not in caplog.text
    assert "optimising" not in caplog.text


@pytest.mark.slow
def test_processes_may_race_to_compile_one_program(call, cache):
    start = FORK.Barrier(3)
    assert in_children(*[lambda: (start.wait(60), call())] * 3) == [0] * 3
    assert call() == 0
    assert {file.suffix for file in cache.iterdir()} == {".treadle"}


@pytest.mark.parametrize("change", ["flags", "CPU part", "libc", "compiler", "wrapped", "option"])
def test_a_binary_belongs_to_its_processor_and_compiler(tmp_path, monkeypatch, change):
    for name in ("compiler", "wrapped"):
        (tmp_path / name).touch(0o700)
    monkeypatch.setenv("CC", f"{tmp_path}/compiler {tmp_path}/wrapped")

    def key():
        return binary_key(CpuDevice(find_compiler()), "source")

    before = key()
    assert key() == before
    if change == "libc":
        monkeypatch.setattr(os, "confstr", lambda _: "glibc 2.0")
    elif change == "option":
        monkeypatch.setenv("CC", os.environ["CC"] + " -O1")
    elif (tmp_path / change).exists():
        (tmp_path / change).write_text("upgraded")
    else:
        monkeypatch.setitem(processor(), change, "other")
    assert key() != before


@pytest.mark.backend("cuda")
def test_a_cubin_belongs_to_its_architecture_and_compiler(monkeypatch):
    keys = {binary_key(select_device(f"cuda:{sm}"), "source") for sm in ("sm_80", "sm_90")}
    monkeypatch.setattr("treadle.plugins.cuda._nvrtc.version", lambda: "1.0")
    assert len({*keys, binary_key(select_device("cuda:sm_80"), "source")}) == 3


@pytest.mark.backend("opencl")
def test_an_opencl_binary_belongs_to_its_driver(monkeypatch):
    device = select_device("opencl")
    before = binary_key(device, "source")
    monkeypatch.setattr(type(device.handle), "driver_version", "other")
    assert binary_key(device, "source") != before


@pytest.mark.slow
@pytest.mark.backend("opencl")
def test_pocl_builds_again_for_a_processor_with_other_features(monkeypatch):
    device = select_device("opencl:portable")

    def programs_after_a_build():
        type(device)(device.handle).build("__kernel void mark(__global int* x) { x[0] = 71; }")
        return len(list(Path(os.environ["POCL_CACHE_DIR"]).glob("**/program.bc")))

    count = programs_after_a_build()
    assert programs_after_a_build() == count
    monkeypatch.setitem(processor(), "flags", "other")
    assert programs_after_a_build() == count + 1


def test_a_full_temporary_folder_is_an_error_that_names_it(tmp_path, monkeypatch):
    compiler = find_compiler()

    def full():
        limit_file_size(100)
        with pytest.raises(treadle.BackendError, match=r"cannot load .* has room"):
            open_library(bytes(1000))
        with pytest.raises(treadle.BackendError):
            compiler.build("int x;")

    assert in_children(full) == [0]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(treadle.BackendError, match="TMPDIR must name a folder that has room"):
        compiler.build("int x;")


def test_the_memory_cache_serves_an_equal_function(cache, caplog):
    x = normal(11, 13)
    treadle.jit(lambda a: a * 17.5)(x)
    _cache.evict(0)
    with caplog.at_level(logging.INFO, "treadle"):
        np.testing.assert_array_equal(treadle.jit(lambda b: b * 17.5)(x), x * 17.5)
    assert not caplog.records


def test_weights_are_neither_in_the_key_nor_in_the_cache(cache):
    x, keys = normal(3, 40), set()
    for seed in (1, 2):
        b, w = Builder(), normal(40, 41, seed=seed)
        model = treadle.load(b.model(b.MatMul(b.input("x", [3, 40]), w, output="y")))
        np.testing.assert_allclose(model.run({"x": x})["y"], x @ w, atol=1e-4)
        keys.add(model.lower({"x": x}).key)
        assert not any(w[0].tobytes() in file.read_bytes() for file in cache.iterdir())
    assert len(keys) == 1


@pytest.mark.slow
def test_shape_variants_share_packed_weights():
    model = treadle.load(encoder(1), dynamic=False)
    model.run(feeds(1, 4))
    resident = model._session._on().prepared
    packed = dict(resident)
    model.run(feeds(2, 4))
    assert resident.keys() == packed.keys() != set()
    assert all(resident[key] is memory for key, memory in packed.items())


def test_an_unusable_folder_warns_and_the_program_runs(call, cache):
    cache.write_text("a file")
    with pytest.warns(UserWarning, match="cannot write its cache"):
        assert call() == 1
