"""Weights that grow when they are prepared are kept only up to a limit."""

import numpy as np
import pytest
from encoder import Builder
from targets import Target, normal, relative_error

import treadle
from treadle.ir import Lifetime

WIDTH, LAYERS = 64, 4


def quantised():
    """Quantised layers, a float one, and the first again."""
    b, x = Builder(14), normal(5, WIDTH)
    y, expected, layers = b.input("x", x.shape), x.astype(np.float64), []
    for layer in range(LAYERS):
        codes = (normal(WIDTH, WIDTH, seed=layer) * 20).astype(np.int8)
        layers.append((b.DequantizeLinear(codes, 1 / 128), codes / 128))
    plain = normal(WIDTH, WIDTH)
    for operand, weight in [*layers, (plain, plain), layers[0]]:
        y, expected = b.MatMul(y, operand), expected @ weight
    return b.model(y), {"x": x}, expected


def load(proto, target, **limits):
    return treadle.load(proto, **target.options(options={"limit-prepared": limits}))


@pytest.mark.parametrize(
    ("limits", "kept"),
    [({}, 5), ({"megabytes": 0, "ratio": 1.5}, 3), ({"megabytes": 0, "ratio": 1.0}, 2)],
)
def test_as_many_weights_are_kept_as_fit_and_each_once(limits, kept):
    proto, feeds, _ = quantised()
    plan = load(proto, Target("cpu"), **limits).lower(feeds).plan
    slots = [plan.slots[k] for k in {slot for launch in plan.run for slot in launch.slots}]
    assert sum(s.nbytes for s in slots if s.lifetime is Lifetime.PREPARED) == kept * 4 * WIDTH**2


def test_weights_that_are_widened_in_every_call_give_the_same_result(device):
    proto, feeds, expected = quantised()
    model = load(proto, device, megabytes=0, ratio=0.0)
    for _ in range(2):
        assert relative_error(*model.run(feeds).values(), expected) < 1e-5
