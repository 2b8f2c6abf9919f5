import logging
import os
import subprocess
import sys

import numpy as np
import pytest
from encoder import Builder, encoder, feeds
from targets import normal

import treadle
from treadle.runtime import _cache

SCRIPT = """
import logging, sys, numpy as np, treadle
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("treadle").setLevel(logging.INFO)
K = int(sys.argv[2])
print(treadle.jit(lambda x: x.sum(1) + K, backend=sys.argv[1], dynamic=True)(np.ones((2, 3))))
"""


def run(backend="cpu", k=1):
    return subprocess.check_output(
        [sys.executable, "-c", SCRIPT, backend, str(k)], text=True
    ).splitlines()


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("opencl", marks=pytest.mark.backend("opencl"))]
)
def test_a_second_process_compiles_nothing(cache, backend):
    assert any("building" in line for line in run(backend))
    files = sorted(cache.iterdir())
    assert run(backend) == ["[4. 4.]"]
    assert sorted(cache.iterdir()) == files


def test_a_changed_global_is_another_program(cache):
    assert [run(k=k)[-1] for k in (1, 2)] == ["[4. 4.]", "[5. 5.]"]


def test_damaged_entries_are_rebuilt(cache):
    run()
    for number, file in enumerate(sorted(cache.iterdir())):
        data = file.read_bytes()
        file.write_bytes(
            data[: len(data) // 2] if number % 2 else data[:-1] + bytes([data[-1] ^ 1])
        )
    output = run()
    assert output[-1] == "[4. 4.]"
    assert len(output) == 3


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


def test_shape_variants_share_packed_weights():
    model = treadle.load(encoder(1), dynamic=False)
    model.run(feeds(1, 4))
    resident = model._residences["cpu"].weights
    packed = dict(resident)
    model.run(feeds(2, 4))
    assert resident.keys() == packed.keys() != set()
    assert all(resident[key] is memory for key, memory in packed.items())


def test_the_least_recently_used_entries_go_first(cache, monkeypatch):
    monkeypatch.setattr(_cache, "LIMIT_BYTES", 3500)
    keys = [str(digit) * 64 for digit in range(4)]
    for age, key in enumerate(keys[:3]):
        _cache.write_entry(key, bytes(1000))
        os.utime(cache / f"{key}.treadle", (age, age))
    _cache.read_entry(keys[0])
    _cache.write_entry(keys[3], bytes(1000))
    assert [_cache.read_entry(key) is not None for key in keys] == [True, False, True, True]
    assert cache.stat().st_mode & 0o077 == 0


def test_an_unusable_folder_warns_and_the_program_runs(cache):
    cache.write_text("a file")
    with pytest.warns(UserWarning, match="cannot write its cache"):
        assert treadle.jit(lambda x: x * 19.25)(np.float32(2)) == 38.5


def test_a_cache_folder_may_start_with_a_tilde_that_names_no_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE_DIR", "~no-such-user")
    assert treadle.runtime.cached("0" * 64, lambda: b"kept") == b"kept"
    assert len(list((tmp_path / "~no-such-user").iterdir())) == 1
