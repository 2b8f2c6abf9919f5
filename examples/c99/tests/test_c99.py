import numpy as np

import treadle
from treadle.testing.conformance import BackendSuite


class TestC99(BackendSuite):
    backend = "c99"


def test_a_softmax_is_one_kernel_of_iso_c():
    def softmax(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    compiled = treadle.jit(softmax, backend="c99")
    x = np.random.default_rng(0).normal(size=(33, 70)).astype(np.float32)
    np.testing.assert_allclose(compiled(x), softmax(x.astype(float)), rtol=1e-5)
    (kernel,) = compiled.lower(x).kernels
    assert "__" not in kernel.source
