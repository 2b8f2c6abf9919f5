"""Each scheduler's kernels against NumPy, at sizes that cross a vector, a group and a tile."""

import numpy as np
import pytest
from programs import random_program
from targets import Target, gelu, layer_norm, normal, softmax

import treadle

CASES = {
    "bias and gelu": (lambda x, b: gelu(x + b), (67, 133), (133,)),
    "a long vector": (lambda x: x * 2 + 1, (70_001,)),
    "rank 0": (lambda x: (x + 1, x.sum().max()), ()),
    "views": (lambda x: np.concatenate([x.T[::-1], np.exp(x[1:, 2:21].reshape(-1, 19))]), (19, 36)),
    "softmax": (softmax, (3, 11, 257)),
    "softmax down columns": (lambda x: softmax(x, 1), (2, 33, 70)),
    "layer norm": (layer_norm, (33, 384), (384,), (384,)),
    "norm of long rows": (layer_norm, (2, 9001), (9001,), (9001,)),
    "column statistics": (lambda x: (x.mean(0), x.var(0)), (1025, 70)),
    "several axes": (lambda x: x.mean((0, 2, 3)), (3, 5, 7, 9)),
    "two launches": (lambda x: x - x.mean(), (300_001,)),
    "two launches down columns": (lambda x: x.mean(0), (9000, 3)),
    "argmax": (lambda x: (x.argmax(1), x.argmin()), (5, 1025)),
    "matmul with epilogue": (
        lambda a, w, b, r: gelu(a @ w / 20 + b) + r,
        (131, 401),
        (401, 70),
        (70,),
        (131, 70),
    ),
    "batched matmul of views": (
        lambda q, k: q.transpose(1, 0, 2) @ k.transpose(1, 2, 0),
        (17, 3, 8),
        (33, 3, 8),
    ),
    "vector products": (lambda a, v: (a @ v, v @ v), (5, 37), (37,)),
    "empty axes": (lambda a, b: (a.sum(1), a @ b, a + 1), (3, 0), (0, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(target, name):
    function, *shapes = CASES[name]
    target.check(function, *(normal(*shape, seed=k) for k, shape in enumerate(shapes)))


def test_rows_may_be_symbolic(target):
    def block(x, w, b):
        return softmax(layer_norm(x @ w + b, b, b))

    compiled = target.jit(block, dynamic={"x": 0})
    w, b = normal(40, 50) / 6, normal(50)
    for rows in (5, 0, 1, 33, 129):
        target.check(block, normal(rows, 40), w, b, compiled=compiled)
    assert len({compiled.lower(normal(rows, 40), w, b).key for rows in (0, 1, 129)}) == 1


def test_every_axis_may_be_symbolic(target):
    def block(x, w):
        return softmax(x @ w), x.sum(0)

    compiled = target.jit(block, dynamic=True)
    for m, k, n in [(3, 5, 7), (1, 1, 1), (70, 200, 65), (2, 0, 3)]:
        target.check(block, normal(m, k), normal(k, n) / 8, compiled=compiled)


def test_long_sums_do_not_drift(device):
    x = np.full((2, 1 << 20), 0.1, np.float32)
    np.testing.assert_allclose(device.jit(lambda x: x.sum(1))(x), x.sum(1, dtype=float), rtol=1e-5)


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 48))]
)
def test_random_programs(seed):
    program, arguments = random_program(seed)
    target = Target(
        "cpu" if seed % 3 == 0 else "reference:kernels", ("default", "gpu-schedules")[seed % 2]
    )
    target.check(
        program, *arguments, compiled=target.jit(program, dynamic=seed % 4 > 1), tolerance=2e-4
    )


@pytest.mark.parametrize(
    "name", ["vectorize", "unroll", "promote-registers", "fuse", "decompose", "plan-memory"]
)
def test_no_pass_but_barriers_is_needed_for_right_answers(name):
    def block(x, w):
        return softmax(x @ w)

    for base in ("default", "gpu-schedules"):
        compiled = treadle.jit(block, pipeline={"extends": base, "remove": [name]})
        Target("cpu").check(block, normal(9, 20), normal(20, 37), compiled=compiled)
