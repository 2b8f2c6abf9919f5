"""The special functions against SciPy's, which computes in float64."""

import numpy as np
import pytest
from scipy import special

import treadle
from treadle import InputError, ops
from treadle.ir import DType, Graph, Input, TensorType

NEAR_ZERO = np.logspace(-30, 0, 300, endpoint=False)
POSITIVE = np.concatenate([NEAR_ZERO, np.linspace(0.003, 12, 2000), np.linspace(12, 80, 100)])
FAR = np.concatenate([POSITIVE, np.logspace(2, 30, 50)])
UNIT = np.concatenate([NEAR_ZERO, np.linspace(0.001, 0.999, 999), 1 - np.logspace(-7, -3, 50)])
NEGATIVE = -np.linspace(0.003, 11.99, 1001)
EDGES = np.array([0, -0.0, 1, -1, 2, -2, np.nan])

# The points at which the relative error counts, and those near zeros, where the absolute one does.
# SciPy itself loses digits in gammaln beside 1 and 2, and in psi beside its poles.
POINTS = {
    "erfcx": (np.append(FAR, NEGATIVE / 8), []),
    "erfinv": (np.append(UNIT, -UNIT), []),
    "erfcinv": (np.append(UNIT, 1 + UNIT), []),
    "ndtri": (UNIT, []),
    "log_ndtr": (np.append(-POSITIVE, UNIT), POSITIVE),
    "gammaln": (FAR[(FAR < 0.8) | (FAR > 2.5)], np.append(POSITIVE, NEGATIVE)),
    "psi": (FAR, NEGATIVE[abs(NEGATIVE % 1 - 0.5) < 0.3]),
    **dict.fromkeys(["i0", "i1"], (np.append(POSITIVE, NEGATIVE), [])),
    **dict.fromkeys(["i0e", "i1e"], (np.append(FAR, NEGATIVE), [])),
    **dict.fromkeys(["k0", "k1"], (POSITIVE, [])),
    **dict.fromkeys(["k0e", "k1e"], (FAR, [])),
    **dict.fromkeys(["j0", "j1"], (UNIT, np.append(POSITIVE, NEGATIVE))),
    **dict.fromkeys(["y0", "y1"], (UNIT / 2, POSITIVE)),
}


def evaluate(name, x, *before):
    given = Input(TensorType(DType.of(x.dtype), x.shape)).output()
    return Graph((given,), (ops.special(name, *before, given),)).evaluate([x], {})[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", POINTS)
def test_a_function_is_right_to_a_few_roundings(name, dtype):
    relative, absolute = (np.asarray(x, dtype) for x in POINTS[name])
    x = np.concatenate([relative, absolute, EDGES.astype(dtype)])
    got, expected = evaluate(name, x), getattr(special, name)(x.astype(np.float64))
    tolerance, count = 16 * np.finfo(dtype).eps, len(relative)
    np.testing.assert_allclose(got[:count], expected[:count], tolerance)
    np.testing.assert_allclose(got[count:], expected[count:], tolerance, tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", [1, 2, 9])
def test_polygamma_is_right_on_both_sides_of_zero(order, dtype):
    x = np.concatenate([np.logspace(-2, 3, 200), -np.arange(9) - 0.3]).astype(dtype)
    expected = special.polygamma(order, x.astype(np.float64))
    np.testing.assert_allclose(evaluate("polygamma", x, order), expected, 16 * np.finfo(dtype).eps)


@pytest.mark.slow
def test_jit_compiles_scipys_ufuncs():
    x = np.linspace(0.01, 0.99, 37)
    function = lambda x: special.gammaln(x) * special.digamma(x) + special.ndtri(x)  # noqa: E731
    np.testing.assert_allclose(treadle.jit(function)(x), function(x), 1e-13)


def test_an_unknown_name_is_refused():
    with pytest.raises(InputError, match="gammaln"):
        ops.special("gamaln", ops.constant(1.0))
