"""Which spellings of a variance take one pass, and that their lookalikes are left alone."""

import numpy as np
import pytest
from targets import normal

import treadle
from treadle.ir import format_graph
from treadle.testing import run_passes

SHAPE = 300, 300
VARIANCES = {
    "columns": lambda x: ((x - x.mean(0)) ** 2).mean(0),
    "kept": lambda x: np.square(x - x.sum(0, keepdims=True) / len(x)).sum(0),
    "all": lambda x: ((x - x.mean()) ** 2).mean(),
    "power of two": lambda x: (((y := x[:256]) - y.mean(0)) ** 2).mean(0),
}
OTHERS = {
    "cached rows": lambda x: ((x - x.mean(1, keepdims=True)) ** 2).mean(1),
    "other axis": lambda x: ((x - x.mean(1)) ** 2).mean(0),
    "other place": lambda x: ((x - x.mean(0)[:, None]) ** 2).mean(0),
    "reversed": lambda x: ((x - x.mean(0)[::-1]) ** 2).mean(0),
    "other count": lambda x: ((x - x.sum(0) / 299) ** 2).mean(0),
    "other array": lambda x: ((x - (x + 1).mean(0)) ** 2).mean(0),
    "no division": lambda x: ((x - x.sum(0)) ** 2).mean(0),
}


@pytest.mark.parametrize("name", [*VARIANCES, *OTHERS])
def test_only_a_variance_of_long_rows_is_raised(name):
    function = (VARIANCES | OTHERS)[name]
    lowered = treadle.jit(function, backend="reference").lower(normal(*SHAPE))
    text = run_passes(format_graph(lowered.graph), "fold-views", "simplify", "raise-variance")
    assert ("welford" in text) == (name in VARIANCES)


def test_a_raised_variance_cancels_nothing():
    x = normal(*SHAPE) + np.float32(1e3)
    got = treadle.jit(VARIANCES["columns"])(x)
    np.testing.assert_allclose(got, x.astype(float).var(0), rtol=1e-4)
