import multiprocessing
import platform

import numpy as np
import pytest
from targets import Target, gelu, normal, softmax

import treadle
from treadle.runtime._selection import available_cores


def block(x, w):
    return softmax(gelu(x @ w / 8))


X, W = normal(300, 70), normal(70, 130)


def test_the_bits_do_not_depend_on_the_thread_count():
    results = [treadle.jit(block, threads=threads)(X, W) for threads in (1, 2, 5)]
    np.testing.assert_array_equal(results[1:], results[:-1])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these flags are for x86")
@pytest.mark.parametrize(("flag", "widest"), [("-mno-avx512f", 8), ("-mno-avx", 4)])
def test_narrower_vector_units(monkeypatch, flag, widest):
    monkeypatch.setenv("CC", f"cc {flag}")
    assert f"f32x{widest * 2}" not in treadle.jit(block).lower(X, W).kernels[0].source
    Target("cpu").check(block, X, W)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_run():
    compiled = treadle.jit(block, threads=2)
    expected = compiled(X, W)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(compiled(X, W), expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_missing_compiler_says_how_to_get_one(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(
        treadle.BackendError, match=r"'no-such-compiler', which was not found. Install"
    ):
        treadle.jit(block)(X, W)


def test_bad_thread_counts_are_refused(monkeypatch):
    with pytest.raises(treadle.InputError, match="threads must be"):
        treadle.jit(block, threads=0)(X, W)
    monkeypatch.setenv("TREADLE_THREADS", "many")
    with pytest.raises(treadle.InputError, match=r"TREADLE_THREADS must be.*'many'"):
        treadle.jit(block)(X, W)


def test_a_cgroup_quota_limits_the_cores(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert available_cores(tmp_path) == 1
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert available_cores(tmp_path) == available_cores(tmp_path / "absent")
