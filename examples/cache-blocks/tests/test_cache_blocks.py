from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle.testing import assert_keeps_contracts, assert_preserves_values
from treadle_cache_blocks import CacheBlocks

PIPELINE = Path(__file__).parents[1] / "pipeline.yaml"


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def is_blocked(compiled, *arrays):
    return any("cache-blocks" in kernel.ir.label for kernel in compiled.lower(*arrays).kernels)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.T, (37, 50)),
        (lambda x: (x + x.T) / 2, (33, 33)),
        (lambda x: np.abs(x.transpose(0, 3, 1, 2)), (2, 5, 19, 21)),
    ],
)
def test_it_takes_transposes_whose_sides_do_not_divide(function, shape, dynamic):
    compiled, x = treadle.jit(function, pipeline=PIPELINE, dynamic=dynamic), normal(*shape)
    assert is_blocked(compiled, x)
    np.testing.assert_array_equal(compiled(x), function(x))


@pytest.mark.parametrize("function", [lambda x: x + x[:, :1], lambda x: x.T.sum(1), np.cumsum])
def test_it_leaves_the_rest_to_other_schedulers(function):
    assert not is_blocked(treadle.jit(function, pipeline=PIPELINE), normal(20, 30))


def test_it_leaves_gpus_alone():
    pipeline = {"extends": str(PIPELINE), "device_class": "gpu"}
    assert not is_blocked(treadle.jit(np.transpose, pipeline=pipeline), normal(20, 30))


@pytest.mark.parametrize("check", [assert_preserves_values, assert_keeps_contracts])
def test_on_random_graphs(check):
    check(CacheBlocks(side=6), pipeline="default")
