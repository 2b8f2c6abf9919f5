from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle.testing import MiscompileError, assert_keeps_contracts, assert_preserves_values, verify
from treadle_fast_exp import FastExp

PIPELINE = Path(__file__).parents[1] / "pipeline.yaml"
SCORES = np.random.default_rng(0).normal(size=(5, 37)).astype(np.float32)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def test_it_is_close_over_the_range_of_normal_results():
    x = np.linspace(-87, 88, 10_001, dtype=np.float32)
    np.testing.assert_allclose(treadle.jit(np.exp, pipeline=PIPELINE)(x), np.exp(x), rtol=3.5e-3)


def test_special_values_stay_exact():
    x = np.float32([0, -np.inf, -200, 200, np.inf, np.nan])
    results = treadle.jit(np.exp, pipeline=PIPELINE)(x)
    np.testing.assert_array_equal(results, [1, 0, 0, np.inf, np.inf, np.nan])


def test_verify_reports_its_error():
    assert 1e-3 < verify(softmax, [SCORES], pipeline=PIPELINE)["fast-exp"] < 5e-3


def test_it_leaves_float64_alone():
    assert verify(softmax, [SCORES.astype(np.float64)], pipeline=PIPELINE) == {}


def test_it_is_a_miscompile_unless_it_is_declared_approximate():
    class Undeclared(FastExp):
        approximate = False

    with pytest.raises(MiscompileError, match=r"pass 'fast-exp'.* is at fault"):
        assert_preserves_values(Undeclared(), softmax, SCORES)


def test_it_keeps_values_and_contracts():
    assert_preserves_values(FastExp(), softmax, SCORES, max_error=5e-3)
    assert_keeps_contracts(FastExp(), softmax, SCORES)
