import numpy as np
import pytest
from encoder import Builder
from targets import normal

import treadle
from treadle.ir import Constant, Map, View

X = normal(2, 3)
OPTIONS = {"backend": "reference", "pipeline": {"passes": ["fold-views", "simplify"]}}


def simplified(function):
    compiled = treadle.jit(function, **OPTIONS)
    np.testing.assert_allclose(compiled(X), function(X), rtol=1e-6)
    return compiled.lower(X).graph.nodes


def operations(function):
    return [node.op.text for node in simplified(function) if isinstance(node, Map)]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.exp(x) + np.exp(x), ["exp", "add"]),
        (lambda x: (np.exp(x), x + 1)[1], ["add"]),
        (lambda x: x * (np.ones_like(x) + 2), ["mul"]),
        (lambda x: (x * 1 - 0) / 1, []),
        (lambda x: x**2 / 4, ["mul", "mul"]),
        (lambda x: x + 0, ["add"]),  # it turns -0.0 into 0.0
        (lambda x: x * 0, ["mul"]),  # it turns inf into NaN
        (lambda x: x * 0.0 + x * -0.0, ["mul", "mul", "add"]),
    ],
)
def test_what_is_left(function, expected):
    assert operations(function) == expected


def test_views_compose_and_cancel():
    assert not simplified(lambda x: x.T.reshape(6).reshape(3, 2).T)
    assert [type(node) for node in simplified(lambda x: x.T[1:][::-1])] == [View]


def test_constant_arrays_fold_and_distinct_ones_stay_apart():
    b = Builder()
    x = b.input("x", [2])
    first, second = b.Add(x, b.Sqrt(np.float32([1, 4]))), b.Add(x, np.float32([3, 4]))
    model = treadle.load(b.model(first, second), **OPTIONS)
    nodes = model.lower({"x": X[0, :2]}).graph.nodes
    assert [node.array.tolist() for node in nodes if isinstance(node, Constant)] == [[1, 2], [3, 4]]
    assert sum(isinstance(node, Map) for node in nodes) == 2
