"""CuPy's arrays stay on the GPU. With none, a stand-in for the driver runs them on the emulator."""

import cuda_driver
import ml_dtypes
import numpy as np
import pytest
from targets import normal

import treadle
from treadle.plugins.cuda import _nvrtc

pytestmark = pytest.mark.backend("cuda")
X = normal(8, 12)


def views(x):
    """The second starts off a vector's boundary, where a GPU faults on a whole vector."""
    return [x, x.reshape(-1)[1:65], x[4:], x.T, x[::-2, 1::3], x[:0], x[3, 5, ...]]


def pytest_generate_tests(metafunc):
    if "cupy" in metafunc.fixturenames:
        emulated = pytest.param("emulated", marks=pytest.mark.slow)
        places = ["gpu"] if metafunc.config.getoption("--gpu") else [emulated]
        metafunc.parametrize("cupy", places, indirect=True)


@pytest.fixture
def cupy(request, monkeypatch):
    if request.param == "gpu":
        yield _nvrtc.cupy()
    else:
        with cuda_driver.emulated(monkeypatch) as module:
            yield module


@pytest.fixture
def gpu(request):
    if not request.config.getoption("--gpu"):
        pytest.skip("it needs a GPU, and --gpu")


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


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_a_write_changes_a_view_and_nothing_else(cupy, dtype):
    def negate(x):
        x[...] = -x

    compiled = treadle.jit(negate)
    expected = (np.arange(7 * 90).reshape(7, 90) % 100).astype(dtype)
    x = cupy.asarray(expected)
    for view, same in zip(views(x), views(expected), strict=True):
        compiled(view)
        negate(same)
        assert x.get().tobytes() == expected.tobytes()


def test_a_write_reaches_elements_that_are_not_aligned(cupy):
    def double(x):
        x *= 2

    expected = np.arange(64, dtype=np.uint8)
    x = cupy.asarray(expected)
    treadle.jit(double)(cupy.ndarray((5,), np.int32, x.data + 3, strides=(6,)))
    double(np.ndarray((5,), np.int32, expected, 3, strides=(6,)))
    np.testing.assert_array_equal(x.get(), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_scalars_and_host_arrays_keep_their_bits(cupy, dtype):
    def scale(x, factor):
        return x * factor, x[0] * factor, x[:0]

    compiled, x = treadle.jit(scale, backend="cuda"), np.array([1, -2, 3], dtype)
    for factor in (2.5, -0.0, np.array(-0.0, dtype)):
        for got, expected in zip(compiled(x, factor), scale(x, factor), strict=True):
            assert np.asarray(got).tobytes() == np.asarray(expected).tobytes()


@pytest.mark.usefixtures("gpu")
def test_work_follows_the_current_stream(cupy):
    compiled, x = treadle.jit(lambda x: x + 1), cupy.zeros(1 << 26, np.float32)
    compiled(x)
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(200):
            x += 1
        assert float(compiled(x).min()) == 201


class Guest:
    """An array of another library. With `signals`, a NumPy array says if it may be written."""

    def __init__(self, array, signals=None):
        self.array, self.signals = array, signals

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        if stream is None and self.signals is not None:
            return self.signals.__dlpack__(max_version=max_version)
        return self.array.__dlpack__(stream=stream, max_version=max_version)


class LikeJax(Guest):
    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        return super().__dlpack__(stream=stream)


class BeforeVersions(Guest):
    def __dlpack__(self, *, stream=None):
        return super().__dlpack__(stream=stream)


def test_another_dlpack_producer_stays_on_the_gpu(cupy):
    x = cupy.asarray(X)
    np.testing.assert_array_equal(treadle.jit(lambda x: x + 1)(Guest(x)).get(), X + 1)
    with pytest.raises(treadle.InputError, match="pass arrays of one kind"):
        treadle.jit(lambda x, y: x + y)(x, Guest(x))


def test_a_dlpack_array_is_written_only_if_its_producer_allows_that(cupy):
    @treadle.jit
    def increment(x):
        x += 1

    x, writeable, read_only = cupy.asarray(X), np.zeros(1), np.broadcast_to(0.0, 1)
    for guest in (Guest(x, read_only), LikeJax(x, writeable), BeforeVersions(x, writeable)):
        with pytest.raises(treadle.InputError, match="read-only"):
            increment(guest)
        np.testing.assert_array_equal(treadle.jit(np.negative)(guest).get(), -X)
    increment(Guest(x, writeable))
    np.testing.assert_array_equal(x.get(), X + 1)


@pytest.fixture
def torch():
    pytest.importorskip("torch.nn")  # without the library, the folder tests/torch takes its name
    return pytest.importorskip("torch")


def test_tensors_come_out_in_memory_that_torch_allocated(torch, cupy, monkeypatch):
    """`record_stream` protects no other. Only such a storage can be resized."""
    on_gpu = cuda_driver.tensor_mover(torch, cupy, monkeypatch)

    def step(x, total):
        total += x.sum()
        return x * 2, x[0, 0], x[:0], x > 5, x.astype(ml_dtypes.bfloat16)

    x, total = torch.arange(12.0).reshape(3, 4), on_gpu(torch.ones(1))
    expected = x * 2, x[0, 0], x[:0], x > 5, x.bfloat16()
    for got, wanted in zip(treadle.jit(step)(on_gpu(x), total), expected, strict=True):
        assert got.untyped_storage().resizable()
        assert got._base is None
        torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=0)
    assert total.tolist() == [67]


@pytest.mark.usefixtures("gpu")
def test_record_stream_keeps_a_result_from_the_next_call(torch):
    compiled, x = treadle.jit(lambda x: x + 1), torch.zeros(1 << 20, device="cuda")
    result, other = compiled(x), torch.cuda.Stream()
    with torch.cuda.stream(other):
        torch.cuda._sleep(1_000_000_000)
        copy = result.clone()
    result.record_stream(other)
    del result
    compiled(x + 5)
    other.synchronize()
    assert copy.unique().tolist() == [1]
