"""Host arrays are read in place, results belong to the caller, and other libraries' arrays work."""

import tracemalloc

import numpy as np
import pytest
from onnx import parser
from targets import normal, softmax

import treadle
from treadle import InputError, UnsupportedError
from treadle.runtime._compiling._compiler import Compiler
from treadle.runtime._memory import _pages

SHARING = ["cpu", pytest.param("opencl", marks=[pytest.mark.backend("opencl"), pytest.mark.slow])]
BIG = normal(400, 600)


@pytest.fixture
def builds(monkeypatch):
    made, real = [], Compiler._executable
    monkeypatch.setattr(Compiler, "_executable", lambda *a: made.append(None) or real(*a))
    return made.__len__


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", SHARING)
def test_host_arrays_are_not_copied(backend):
    compiled = treadle.jit(lambda x: x.max(1), backend=backend, dynamic=False)
    for x in (BIG, BIG.T, BIG[::-2, 5::3], np.broadcast_to(BIG[0], BIG.shape)):
        np.testing.assert_array_equal(compiled(x), x.max(1))
        assert peak_bytes(compiled, x) < x.nbytes / 8
    assert peak_bytes(compiled, BIG.astype(">f4")) > BIG.nbytes, "the measure must see a copy"


@pytest.mark.backend("opencl")
def test_a_cpu_opencl_driver_works_in_the_callers_own_memory():
    """What the driver allocates is hidden from `tracemalloc`."""
    import pyopencl as cl

    (device, *_) = (d for d in treadle.devices() if getattr(d, "on_cpu", False))
    x = np.zeros(1001, np.float32)[1:]
    memory, seen = device.mirror(x, filled=True), np.empty_like(x)
    x[:] = 7
    device.download(memory, seen)
    assert memory.flags & cl.mem_flags.USE_HOST_PTR
    np.testing.assert_array_equal(seen, x)


def test_a_new_stride_needs_no_new_program(builds):
    compiled = treadle.jit(lambda x: x + 1, dynamic=True)
    for x in (BIG[:, :500], BIG[::2, 7:307], BIG[::3, 1:], BIG.reshape(200, -1)[:, :900]):
        np.testing.assert_array_equal(compiled(x), x + 1, strict=True)
    assert builds() == 1
    np.testing.assert_array_equal(compiled(BIG), BIG + 1)
    np.testing.assert_array_equal(compiled(BIG[:9, ::-5]), BIG[:9, ::-5] + 1)  # small, so copied
    assert builds() == 2


@pytest.mark.slow
def test_strided_operands_reach_every_scheduler():
    def mixed(x, w, rows):
        return x @ w, softmax(x), x.sum(0), np.cumsum(x, 1), x[rows], x.reshape(-1), w

    x, w, rows = BIG[::-2, 3::4], BIG[:130, :150].T, np.array([199, 0, -3])
    for got, wanted in zip(treadle.jit(mixed)(x, w, rows), mixed(x, w, rows), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_pages_are_reused_only_when_every_view_has_gone():
    compiled = treadle.jit(lambda x: x + 1)
    first = compiled(BIG)
    address, corner = first.ctypes.data, memoryview(first[:2].T[:3])
    del first
    second = compiled(-BIG)
    np.testing.assert_array_equal(corner, BIG[:2].T[:3] + 1)
    del corner
    third = compiled(BIG * 2)
    assert third.ctypes.data == address
    np.testing.assert_array_equal([second, third], [1 - BIG, BIG * 2 + 1])


def test_a_large_kept_output_holds_its_pages():
    model, a = subtraction(), BIG.ravel()
    first, second = (model.run({"a": x, "b": a}, keep_on_device=["z"])["z"] for x in (a, -a))
    np.testing.assert_array_equal(model.run({"a": first, "b": second})["y"], -2 * a)


def test_the_pool_is_bounded_and_keeps_the_sizes_last_freed(monkeypatch):
    monkeypatch.setattr(_pages, "_pool", pool := _pages._Pool())
    monkeypatch.setattr(_pages, "_KEPT", 1 << 20)
    for n in (1 << 17, 1 << 18, 1 << 21):
        outputs = [_pages.on_used_pages(n, (n,), np.dtype(np.uint8)) for _ in range(6)]
        del outputs
    assert [block.size >> 18 for blocks in pool.free.values() for block in blocks] == [1] * 4


def subtraction(**options):
    text = """<ir_version: 8, opset_import: ["": 17]>
    g (float[n] a, float[n] b) => (float[n] y, float[n] z) { y = Sub(a, b) z = Neg(a) }"""
    return treadle.load(parser.parse_model(text), **options)


def test_a_call_like_an_earlier_one_is_still_checked():
    model, a, b = subtraction(backend="reference"), normal(3), normal(3, seed=1)
    for _ in range(2):
        for feeds in ({"a": a, "b": b}, {"b": b, "a": a}, {"b": b[::-1].copy()[::-1], "a": a}):
            np.testing.assert_array_equal(model.run(feeds)["y"], a - b)
            assert list(model.run(feeds, outputs=["z"])) == ["z"]
            assert isinstance(model.run(feeds, keep_on_device=["z"])["z"], treadle.DeviceArray)
        for bad in ({"a": a, "b": b[:2]}, {"a": a, "b": b.astype(int)}, {"a": a, "c": b}):
            with pytest.raises(InputError):
                model.run(bad)
        with pytest.raises(InputError, match="must be a list"):
            model.run({"a": a, "b": b}, outputs="z")


def test_a_kept_output_takes_jit_and_models_to_its_device_and_speaks_dlpack():
    a = normal(3)
    kept = subtraction(backend="reference").run({"a": a, "b": a}, keep_on_device=["z"])["z"]
    result = treadle.jit(lambda x, y: x * y)(kept, a)
    assert (type(result), result.device.name) == (treadle.DeviceArray, "reference")
    shared = np.from_dlpack(result)
    assert not shared.flags.writeable
    np.testing.assert_array_equal(shared, -a * a)
    again = subtraction().run({"a": kept, "b": a}, keep_on_device=["z"])
    assert again["z"].device.name == "reference"
    np.testing.assert_array_equal(again["y"], -2 * a)


class Guest:
    """An array of a library that Treadle has never heard of."""

    def __init__(self, array, place=(1, 0)):
        self.array, self.place = array, place

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.place


class Standard(Guest):
    def __array_namespace__(self):
        return self

    def from_dlpack(self, array):
        return Standard(np.from_dlpack(array))


def test_any_dlpack_producer_on_the_host_works():
    compiled, x = treadle.jit(lambda x: x + 1, backend="reference"), normal(2, 3).T
    np.testing.assert_array_equal(compiled(Guest(x)), x + 1, strict=True)
    np.testing.assert_array_equal(compiled(Standard(x)).array, x + 1, strict=True)
    with pytest.raises(UnsupportedError, match=r"argument 'x' is a .*Guest.*where no backend runs"):
        compiled(Guest(x, (8, 0)))
    with pytest.raises(InputError, match="cannot share its memory"):
        compiled(Guest(x.astype(">f4")))
