"""Nothing waits for the cycle collector: what is dropped takes its device memory with it."""

import gc
import sys

import numpy as np
import pytest
from encoder import Builder
from targets import normal, softmax

import treadle
from treadle.runtime._selection import select_device


@pytest.fixture
def live_buffers(device, monkeypatch):
    """Counts the buffers that the device made in the test and that something still holds."""
    if device.backend == "reference":
        pytest.skip("it has no device memory")
    # Device memory takes no weak references. The first entry shows the count of an unused one.
    watched, kind = [object()], type(select_device(device.backend))

    def watching(make):
        def made(*arguments, **keywords):
            watched.append(make(*arguments, **keywords))
            return watched[-1]

        return made

    def count():
        unused, *references = map(sys.getrefcount, watched)
        return sum(number > unused for number in references)

    for method in ("allocate", "mirror"):
        monkeypatch.setattr(kind, method, watching(getattr(kind, method)))
    gc.disable()
    yield count
    gc.enable()


def test_a_dropped_function_frees_its_buffers(device, live_buffers):
    compiled = device.jit(lambda x: softmax(x, 0).sum(1))
    np.testing.assert_allclose(compiled(normal(5, 7)).sum(), 7, rtol=1e-5)
    assert live_buffers() > 0
    del compiled
    assert live_buffers() == 0


def test_a_dropped_model_frees_its_weights(device, live_buffers):
    b, x, w = Builder(), normal(2, 70), normal(70, 33)
    model = treadle.load(b.model(b.MatMul(b.input("x", x.shape), w)), **device.options())
    np.testing.assert_allclose(*model.run({"x": x}).values(), x @ w, atol=2e-5)
    assert live_buffers() > 0
    del model
    assert live_buffers() == 0
