"""A stand-in for the NVIDIA driver under the real CuPy: the host's memory, and the emulator.

Only the calls that the `cuda` backend may make are replaced. Any other reaches for the driver and
fails, as one that compiles a kernel of CuPy's own would on a machine without CUDA's headers.
"""

import contextlib
import ctypes
import types

import numpy as np

from treadle.plugins.cuda import _backend, _nvrtc
from treadle.runtime._selection import select_device


@contextlib.contextmanager
def listing(monkeypatch, capabilities):
    """The driver lists GPUs of these names."""
    runtime = _nvrtc.cupy().cuda.runtime
    cards = [
        {"name": name.encode(), "major": number // 10, "minor": number % 10}
        for name, number in capabilities.items()
    ]
    monkeypatch.setattr(runtime, "getDeviceCount", cards.__len__)
    monkeypatch.setattr(runtime, "getDeviceProperties", cards.__getitem__)
    _backend._cards.cache_clear()
    try:
        yield
    finally:
        _backend._cards.cache_clear()


def on_host(array):
    """A NumPy view of a CuPy array."""
    interface = {"data": (array.data.ptr, False), "shape": array.shape, "strides": array.strides}
    interface |= {"typestr": array.dtype.str, "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


@contextlib.contextmanager
def emulated(monkeypatch):
    """CuPy, with one GPU."""
    cupy, emulator = _nvrtc.cupy(), select_device("cuda-emu")

    class Array(cupy.ndarray):
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, *, stream=None, max_version=None):
            return on_host(self).__dlpack__(max_version=max_version)

        def get(self, out=None):
            if out is None:
                return on_host(self).copy()
            assert (out.shape, out.dtype) == (self.shape, self.dtype)
            ctypes.memmove(out.ctypes.data, self.data.ptr, self.nbytes)
            return out

    def allocate(nbytes):
        block = emulator.allocate(nbytes)
        memory = cupy.cuda.UnownedMemory(block.ctypes.data, nbytes, block, 0)
        return cupy.cuda.MemoryPointer(memory, 0)

    def upload(array):
        assert array.ndim, "CuPy would compile its kernel for `fill`"
        result = Array(array.shape, array.dtype)
        ctypes.memmove(result.data.ptr, array.tobytes(), array.nbytes)
        return result

    class Module:
        def load(self, binary):
            self.binary = binary

        def get_function(self, name):
            (function,) = emulator.load(self.binary, [name])

            def launch(grid, block, given):
                with emulator.launching():
                    function(
                        grid, block, [on_host(a) if isinstance(a, Array) else a for a in given]
                    )

            return launch

    stream = types.SimpleNamespace(synchronize=lambda: None)
    replacements = {
        "cupy.ndarray": Array,
        "cupy.empty": Array,
        "cupy.asarray": upload,
        "cupy.from_dlpack": lambda producer: producer.array,
        "cupy.cuda.Device": contextlib.nullcontext,
        "cupy.cuda.Module": Module,
        "cupy.cuda.Stream": types.SimpleNamespace(from_external=contextlib.nullcontext),
        "cupy.cuda.get_current_stream": lambda: stream,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(name, replacement)
    for name in ("build", "toolchain"):
        monkeypatch.setattr(_backend.CudaDevice, name, staticmethod(getattr(emulator, name)))
    with listing(monkeypatch, {"Stand-in": 80}), cupy.cuda.using_allocator(allocate):
        yield cupy


def tensor_mover(torch, cupy, monkeypatch):
    """A function that moves a tensor to CuPy's GPU. For the stand-in, it only has to claim that."""
    if cupy.cuda.Device is not contextlib.nullcontext:
        return torch.Tensor.cuda

    class OnGpu(torch.Tensor):
        is_cpu, is_cuda = False, True

        def get_device(self):
            return 0

    monkeypatch.setattr(torch.cuda, "current_stream", lambda ordinal: None)
    return lambda tensor: tensor.as_subclass(OnGpu)
