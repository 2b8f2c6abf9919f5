import numpy as np
import pytest
from encoder import Builder, encoder, feeds
from targets import gelu, layer_norm, normal, softmax

import treadle

pytestmark = pytest.mark.parametrize("pipeline", ["default", "gpu-schedules"])


def labels(lowered, launches="run"):
    return [lowered.kernels[launch.kernel].ir.label for launch in getattr(lowered.plan, launches)]


def lower(function, pipeline, *shapes, **options):
    return treadle.jit(function, pipeline=pipeline, **options).lower(*(normal(*s) for s in shapes))


@pytest.mark.parametrize("dynamic", [False, True])
def test_spelled_out_patterns_are_one_kernel(pipeline, dynamic):
    def kernels(function, *shapes):
        return labels(lower(function, pipeline, *shapes, dynamic=dynamic))

    assert kernels(softmax, (64, 100)) == ["rownorm"]
    assert kernels(layer_norm, (2, 32, 100), (100,), (100,)) == ["rownorm"]
    assert kernels(lambda x, b: gelu(x + b), (64, 100), (100,)) == ["elementwise"]
    assert kernels(lambda x: (x.mean(1), x.var(1)), (64, 100)) == ["rownorm"]


def test_a_matmul_absorbs_bias_activation_and_residual(pipeline):
    def block(x, w, b, r):
        return layer_norm(gelu(x @ w + b) + r, b, b)

    lowered = lower(block, pipeline, (20, 30), (30, 40), (40,), (20, 40))
    assert labels(lowered) == ["matmul", "rownorm"]
    assert [len(kernel.ir.parameters) for kernel in lowered.kernels] == [5, 3]


def test_a_costly_producer_is_not_recomputed_for_each_reader(pipeline):
    assert len(labels(lower(lambda x, y: x + np.exp(y), pipeline, (64, 100), (100,)))) == 2
    assert len(labels(lower(lambda x, w: np.exp(x) @ w, pipeline, (64, 100), (100, 8)))) == 2


def test_an_outer_difference_is_computed_again_rather_than_stored(pipeline):
    def function(a, b):
        difference = a[:, None] - b
        return np.abs(difference).sum(0), (difference * difference).sum(1)

    assert len(labels(lower(function, pipeline, (40,), (30,)))) == 2


def test_max_ops_bounds_a_group(pipeline):
    limited = {"extends": pipeline, "options": {"fuse": {"max_ops": 2}}}
    assert len(labels(lower(lambda x: np.exp(np.tanh(np.sin(np.cos(x)))), limited, (8,)))) == 2


@pytest.mark.slow
def test_equal_layers_share_kernels_and_memory(pipeline):
    shallow, deep = (
        treadle.load(encoder(n), pipeline=pipeline).lower(feeds(2, 20)) for n in (2, 5)
    )
    assert len(deep.plan.run) - len(shallow.plan.run) == 3 * 9
    assert len(deep.kernels) == len(shallow.kernels)

    def arena(plan):
        return sum(
            slot.nbytes for slot in plan.slots if slot.lifetime is treadle.ir.Lifetime.SCRATCH
        )

    unplanned = treadle.load(encoder(5), pipeline={"extends": pipeline, "remove": ["plan-memory"]})
    assert arena(deep.plan) < arena(unplanned.lower(feeds(2, 20)).plan) / 5


def test_work_on_weights_alone_is_done_on_load(pipeline):
    b = Builder()
    model = b.model(b.MatMul(b.input("x", [4, 20]), b.Exp(normal(20, 20))))
    lowered = treadle.load(model, pipeline=pipeline).lower({"x": normal(4, 20)})
    assert labels(lowered) == ["matmul"]
    assert (
        labels(lowered, "prepare") == ["elementwise", "pack"][: 2 if pipeline == "default" else 1]
    )


def test_statistics_stay_with_a_reduction_that_cannot_join_its_reader(pipeline):
    lowered = lower(lambda x: (x - x.mean(0)) / x.std(0), pipeline, (100_000, 20))
    assert labels(lowered) == ["reduce", "reduce", "elementwise"]
    assert ["sqrt" in kernel.source for kernel in lowered.kernels] == [False, True, False]
