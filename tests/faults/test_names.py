"""No name of a user's reaches the generated code, so none can collide (AITemplate #838)."""

import re
import sys

import numpy as np
from encoder import Builder
from targets import normal

import treadle
from treadle.ir import NameSupply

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


def test_hostile_keywords_and_labels_change_nothing(target):
    def program(names):
        def copy(k, x):
            y, t = k.output(x.dtype, x.shape, names[0]), k.thread(3)
            value = k.load(x[t])
            for name in names:
                buffer = k.private(x.dtype, [1], name)
                k.store(buffer[0], value)
                value = k.load(buffer[0])
            k.store(y[t], value)
            return y

        copy.__name__ = names[3]
        kernel, arguments = treadle.kernel(copy), dict.fromkeys(names, normal(3))
        return target.jit(lambda **given: kernel(given[names[-1]])).lower(**arguments)

    hostile, tame = program(NAMES), program([f"x{number}" for number in range(len(NAMES))])
    assert hostile.key == tame.key
    if not target.device.runs_ir:
        assert [k.source for k in hostile.kernels] == [k.source for k in tame.kernels]


def test_a_name_costs_the_same_after_a_hundred_thousand_others():
    def lines_for_a_name():
        events, before = [], sys.gettrace()
        sys.settrace(trace := lambda *event: events.append(event) or trace)
        supply.fresh("v")
        sys.settrace(before)
        return len(events)

    supply = NameSupply()
    first = lines_for_a_name()
    names = [supply.fresh(stem) for stem in ["v", "v_1", "a.b", "größe", "*/", "x", ""] * 15_000]
    assert lines_for_a_name() == first
    assert len(set(names)) == len(names)
    assert all(name.isascii() and name.isidentifier() for name in names)
    assert supply.scope().fresh("v") not in names
