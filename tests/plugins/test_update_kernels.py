"""The kernels of updates: right for any strided target, and proved free of races."""

import functools

import numpy as np
import pytest
from targets import Target, normal

import treadle
from treadle import ops
from treadle.ir import DType, Graph, Input, Op, Size, TensorType

KEYS = {
    "short rows": ((700, 5), np.s_[:, 1:4]),
    "merged axes": ((40, 33, 3), np.s_[3:38]),
    "reversed": ((9, 9001), np.s_[7:1:-2, ::-1]),
    "many axes": ((6, 5, 4, 7, 4, 3), np.s_[1:, ::2, :3, ::-3, 1:3, 2]),
    "from the end": ((5, 30, 2, 3), np.s_[::2, -12, 0]),
    "one element": ((4, 5), np.s_[2, 3]),
}


def add_at(key):
    def function(x, y):
        x[key] += y

    return function


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", KEYS)
def test_an_update_writes_its_elements_and_no_others(device, name, dynamic, monkeypatch):
    monkeypatch.setattr("treadle.plugins.numpy._tracer._writes.is_small_part", lambda *_: True)
    shape, key = KEYS[name]
    x = normal(*shape)
    expected, y = x.copy(), np.array(x[key] * 3)
    add_at(key)(expected, y)
    options = {"backend": device.backend, "pipeline": device.pipeline, "dynamic": dynamic}
    treadle.jit(add_at(key), **options)(x, y)
    np.testing.assert_array_equal(x, expected)


def test_a_step_may_be_a_size(device):
    rows, step = Size("rows"), Size("step")
    x = Input(TensorType(DType.FLOAT32, (rows * (step + 1), 6))).output()
    y = Input(TensorType(DType.FLOAT32, (rows, 6))).output()
    gap = Input(TensorType(DType.FLOAT32, (step,))).output()
    new = ops.update(ops.elementwise(Op.NEG, x), y, lambda at: (at[0] * (step + 1), at[1]))
    graph = Graph((x, y, gap), (new,), (rows, step))
    compiled = treadle.compile(graph, backend=device.backend, pipeline=device.pipeline)
    base, values = normal(111, 6), normal(37, 6)
    expected = -base
    expected[::3] = values
    np.testing.assert_array_equal(compiled(base, values, normal(2))[0], expected)


def test_large_parts_of_a_returned_join_are_computed_into_it():
    def join(x):
        return np.concatenate([x * 2, x[:, :70] + 1, -x], 1)

    compiled, x = treadle.jit(join), normal(61, 131)
    plan = compiled.lower(x).plan
    assert [launch.written for launch in plan.launches] == [(plan.outputs[0][0],)]
    np.testing.assert_array_equal(compiled(x), join(x))
    assert len(treadle.jit(lambda x: join(x) * 3).lower(x).plan.launches) == 1


def with_updates(function, device, monkeypatch, **options):
    monkeypatch.setattr("treadle.plugins.numpy._tracer._writes.is_small_part", lambda *_: True)
    return treadle.jit(function, backend=device.backend, pipeline=device.pipeline, **options)


def smooth(x):
    x = x.copy()
    left, middle, right = (
        (slice(start, stop),) * x.ndim for start, stop in ((0, -3), (2, -1), (3, None))
    )
    x[middle] += x[left] - x[right]
    return x


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def test_a_stencil_on_its_own_base_is_one_pass(device, monkeypatch):
    compiled, x = with_updates(smooth, device, monkeypatch), normal(131, 70)
    np.testing.assert_array_equal(compiled(x), smooth(x))
    plan = compiled.lower(x).plan
    assert plan is None or len(plan.launches) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shapes", "dynamic"),
    [
        ([(20011,), (9,), (30, 21, 22), (8, 9001)], False),
        ([(20011,), (8195,), (7,), (2,)], True),
        ([(131, 70), (9, 4), (2, 11), (11, 3)], True),
    ],
)
def test_a_stencil_copies_its_whole_border(shapes, dynamic, monkeypatch):
    compiled = with_updates(smooth, Target("cpu"), monkeypatch, dynamic=dynamic)
    for shape in shapes:
        np.testing.assert_array_equal(compiled(x := normal(*shape)), smooth(x))


def walls(p):
    p[:, -1] = p[:, -2]
    p[0, :] = 2 * p[1, :]
    p[:, 0] += p[:, 1]
    p[-1, 1:-1] = p[-2, 2:]
    p[0, 0] = p[0, 0] + p[-1, 1]


def shifted_wall(p):
    first = p[0] + 0
    p[0, :] = p[-1, :]
    p[1:, 0] = p[:-1, 0]
    p[-1, :] = first


@pytest.mark.parametrize(
    ("function", "dynamic"), [(walls, False), slow(walls, True), slow(shifted_wall, False)]
)
def test_small_updates_of_one_array_keep_their_order(device, function, dynamic, monkeypatch):
    x = normal(37, 23)
    function(expected := x.copy())
    with_updates(function, device, monkeypatch, dynamic=dynamic)(x)
    np.testing.assert_array_equal(x, expected)


def test_boundary_conditions_are_one_kernel_on_a_cpu(monkeypatch):
    monkeypatch.setattr("treadle.plugins.numpy._tracer._writes.is_small_part", lambda *_: True)
    assert len(treadle.jit(walls, backend="cpu").lower(normal(37, 23)).plan.launches) == 1
