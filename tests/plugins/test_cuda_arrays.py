"""CuPy's arrays stay on the GPU. With none, stand-ins for them live in the emulator's memory."""

import ctypes
import types

import numpy as np
import pytest
from targets import normal

import treadle
from treadle.plugins.cuda import _arrays, _nvrtc
from treadle.plugins.cuda._backend import Cuda
from treadle.runtime._selection import select_device

pytestmark = pytest.mark.backend("cuda")
X = normal(8, 12)


def views(x):
    """The second starts off a vector's boundary, where a GPU faults on a whole vector."""
    return [x, x.reshape(-1)[1:65], x[4:], x.T, x[::-2, 1::3], x[:0], x[3, 5, ...]]


@pytest.fixture
def cupy(request):
    if not request.config.getoption("--gpu"):
        pytest.skip("it needs a GPU, and --gpu")
    return _nvrtc.cupy()


def test_any_view_comes_back_as_a_cupy_array(cupy):
    results = treadle.jit(lambda arrays: [a * 2 for a in arrays])(views(cupy.asarray(X)))
    for got, given in zip(results, views(X), strict=True):
        assert isinstance(got, cupy.ndarray)
        np.testing.assert_array_equal(got.get(), given * 2, strict=True)


def test_a_write_reaches_the_array(cupy):
    def accumulate(x, y):
        x += y

    x, expected, compiled = cupy.asarray(X), X.copy(), treadle.jit(accumulate)
    compiled(x[::-1, ::2], x[:, 1::2])
    accumulate(expected[::-1, ::2], expected[:, 1::2])
    np.testing.assert_array_equal(x.get(), expected)
    with pytest.raises(treadle.InputError, match="overlaps argument 'y'"):
        compiled(x[1:], x[:-1])


def test_work_follows_the_current_stream(cupy):
    compiled, x = treadle.jit(lambda x: x + 1), cupy.zeros(1 << 26, np.float32)
    compiled(x)
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(200):
            x += 1
        assert float(compiled(x).min()) == 201


def test_another_dlpack_producer_stays_on_the_gpu(cupy):
    x = cupy.asarray(X)

    class Guest:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    np.testing.assert_array_equal(treadle.jit(lambda x: x + 1)(Guest()).get(), X + 1)
    with pytest.raises(treadle.InputError, match="pass arrays of one kind"):
        treadle.jit(lambda x, y: x + y)(x, Guest())


@pytest.mark.slow
def test_any_view_on_the_emulator(monkeypatch):
    class StandIn:
        def __init__(self, array):
            self.shape, self.dtype, self.strides = array.shape, array.dtype, array.strides
            self.data = types.SimpleNamespace(ptr=array.ctypes.data, owner=array)
            self.device = types.SimpleNamespace(id=0)

    def unowned(address, nbytes, owner, ordinal):
        assert memory.ctypes.data <= address <= memory.ctypes.data + memory.nbytes - nbytes
        return (ctypes.c_char * nbytes).from_address(address)

    cuda = types.SimpleNamespace(UnownedMemory=unowned, MemoryPointer=lambda block, _: block)
    device = select_device("cuda-emu")
    memory = device.mirror(X, filled=True)
    monkeypatch.setattr(
        _nvrtc, "cupy", lambda: types.SimpleNamespace(ndarray=np.ndarray, cuda=cuda)
    )
    monkeypatch.setattr(Cuda, "adapter", lambda *_: _arrays.CuPyArrays(lambda: [device]))
    results = treadle.jit(lambda arrays: [a * 2 for a in arrays])([*map(StandIn, views(memory))])
    for got, given in zip(results, views(X), strict=True):
        np.testing.assert_array_equal(got, given * 2, strict=True)
