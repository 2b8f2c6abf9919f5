"""Random NumPy programs, and pipelines that lack a pass, against NumPy."""

import pytest
from programs import random_program
from targets import Target, normal, softmax

import treadle


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 36))]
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
