"""No name of a user's reaches the generated code, so none can collide."""

import re

import numpy as np
from encoder import Builder
from targets import normal

import treadle

NAMES = [
    "reshape_14",
    "a.b",
    "a_b",
    "float",
    "kernel",
    "threadIdx",
    "größe",
    "*/ x",
    "kernel_0",
    "v_1",
    "in_0",
]


def load(names, target):
    b = Builder()
    total = b.input(names[0], [names[-1], 3])
    for number, name in enumerate(names[1:], 2):
        total = b.Add(total, b.Mul(b.input(name, [names[-1], 3]), float(number)))
    model = b.model(b.Identity(total, output=f"{names[-2]} \\"))
    return treadle.load(model, **target.options(), dynamic=True)


def test_hostile_names_change_nothing(target):
    plain = [f"x{number}" for number in range(len(NAMES))]
    arrays = [normal(2, 3, seed=seed) for seed in range(len(NAMES))]
    hostile, tame = (
        load(names, target).lower(dict(zip(names, arrays, strict=True))) for names in (NAMES, plain)
    )
    assert hostile.key == tame.key
    if not target.device.runs_ir:  # an interpreter's source is the IR as text, and is never built
        assert [k.source for k in hostile.kernels] == [k.source for k in tame.kernels]
        assert not any(re.search(r"reshape_14|a_b|größe", k.source) for k in hostile.kernels)
    if target.runs:
        (got,) = load(NAMES, target).run(dict(zip(NAMES, arrays, strict=True))).values()
        np.testing.assert_allclose(got, sum(k * a for k, a in enumerate(arrays, 1)), atol=1e-5)
    else:
        assert all(kernel.binary for kernel in hostile.kernels)
