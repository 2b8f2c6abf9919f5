"""Code is never stale, a guard never lets a wrong call through, and no array changes unasked."""

import importlib
import logging
import sys

import numpy as np
import pytest
from encoder import Builder
from targets import layer_norm, normal, softmax
from windows import conv

import treadle
from treadle import InputError
from treadle.pipeline import digest
from treadle.runtime._compiling import _compiler, _store

K = 1


# Triton #7322 and #4051
def test_a_changed_global_or_helper_is_seen_and_an_unchanged_program_is_reused(
    device, tmp_path, monkeypatch, caplog
):
    def write_helper(body):
        (tmp_path / "edited.py").write_text(f"def helper(x, k):\n    return {body}\n")
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_helper("x + k")
    edited = importlib.import_module("edited")
    monkeypatch.setitem(sys.modules, "edited", sys.modules.pop("edited"))
    compiled, x = device.jit(lambda x: edited.helper(x, K)), np.int32([10, 20])
    assert compiled(x).tolist() == [11, 21]
    monkeypatch.setitem(globals(), "K", 2)
    assert compiled(x).tolist() == [12, 22]

    # This is the first program again, so it comes from the disk, as it would in a new process.
    write_helper("x + (k - 1)")
    importlib.reload(edited)
    _store._loaded.clear()
    with caplog.at_level(logging.INFO, "treadle"):
        assert compiled(x).tolist() == [11, 21]
    assert device.device.runs_ir or not caplog.records


# loopy #627
@pytest.mark.parametrize("pipeline", ["default", "gpu-schedules"])
def test_no_pass_changes_its_input(pipeline):
    def function(x, w):
        y = conv(x, w)[0, 0]
        return layer_norm(softmax(y @ y.T) @ y, y[0], y[1])

    compiler, seen = _compiler.Compiler("cpu", pipeline, None), []
    request = treadle.jit(function)._request((normal(1, 2, 4, 4), normal(2, 2, 1, 1)), {})
    passes = {entry.name for entry in compiler.runner.pipeline.passes}

    def observe(event):
        seen.append((event.entry.name, event.after, digest(event.after)))

    before, listening = digest(request.graph), compiler.but(observe=observe)
    first, second = ([k.source for k in listening.lower(request).kernels] for _ in range(2))
    assert (first, digest(request.graph)) == (second, before)
    assert passes <= {name for name, _, _ in seen}
    assert [name for name, made, then in seen if digest(made) != then] == []


def test_loading_changes_neither_the_model_nor_the_pipeline():
    b, pipeline = Builder(), {"remove": ["unroll"], "options": {"fuse": {"max_ops": 3}}}
    proto, x = b.model(b.MatMul(b.input("x", [2, 9]), normal(9, 9))), normal(2, 9)
    before = proto.SerializeToString(), repr(pipeline)
    treadle.load(proto, backend="reference", pipeline=pipeline).run({"x": x})
    assert (proto.SerializeToString(), repr(pipeline)) == before


# pytorch #198131
def test_a_copy_does_not_follow_its_source(device):
    def function(source, target, line):
        target[:] = source
        source += 10
        view, copy = line[::-1], line.copy()
        line[1:] += line[:-1]  # NumPy reads all of an operand that overlaps before it writes
        return view - copy

    ours, theirs = ([normal(37, seed=seed) for seed in range(3)] for _ in range(2))
    np.testing.assert_array_equal(device.jit(function)(*ours), function(*theirs))
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(ours[1], normal(37))


# pytorch #139789
def test_a_written_array_that_overlaps_another_is_refused(device):
    def function(p, q):
        p *= 3
        return p + q

    compiled, z = device.jit(function), np.ones(3, np.float32)
    np.testing.assert_array_equal(compiled(z[:2].copy(), z[1:]), [4, 4])
    with pytest.raises(InputError, match="'p', which overlaps argument 'q'"):
        compiled(z[:2], z[1:])
    np.testing.assert_array_equal(z, 1)


# pytorch #113875 and TVM #3606
def test_a_branch_on_a_shape_and_a_broadcast_are_guarded(device):
    def function(x, a, b):
        return (a + b) * (2 if x.shape == (2, 3) else 3)

    compiled = device.jit(function, dynamic=True)
    for shape, n in [((2, 3), 2), ((2, 3), 1), ((3, 2), 1), ((2, 4), 1), ((2, 3), 2)]:
        device.check(function, normal(*shape), normal(n), normal(3, 2), compiled=compiled)
    with pytest.raises(InputError, match=r"cannot broadcast \(3,\) with \(3, 2\)"):
        compiled(normal(2, 3), normal(3), normal(3, 2))
