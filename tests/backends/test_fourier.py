"""The kernels of Fourier transforms are as accurate as NumPy's, and take the ops around them."""

import functools

import numpy as np
import pytest
from targets import Target, normal, relative_error

import treadle
from treadle import ops
from treadle.ir import DType, Graph, Input, TensorType

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def check(target, function, *arguments, **options):
    target.require(*(array.real.dtype for array in arguments))
    compiled = target.jit(function, **options)
    if not target.runs:
        target.check(function, *arguments, compiled=compiled)
        return
    got, expected = compiled(*arguments), function(*(x.astype(float) for x in arguments))
    assert got.shape == expected.shape
    assert relative_error(got, expected) < 5 * np.finfo(got.dtype).eps


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((5, 24), 1, np.float32),
        slow((1190,), 0, np.float64),  # a split, with the radices 2, 5, 7 and 17
    ],
)
def test_a_transform_is_as_accurate_as_numpys(target, shape, axis, dtype):
    check(target, lambda x: np.fft.fft(x, axis=axis), normal(*shape, dtype=dtype))


@pytest.mark.slow
def test_the_last_tile_of_columns_may_be_partly_filled():
    check(Target("cpu"), lambda x: np.fft.fft(x, axis=1), normal(2, 32, 70))


@pytest.mark.slow
def test_a_batch_of_split_transforms_is_proved_free_of_races():
    lowered = treadle.jit(np.fft.ifft, backend="cpu").lower(np.zeros((9, 17, 35 * 47), complex))
    assert "fourier" in [kernel.ir.label for kernel in lowered.kernels]


@pytest.mark.slow
def test_a_large_prime_and_a_long_table_of_twiddles_lose_no_accuracy():
    x = normal(4099, dtype=np.float64)
    assert relative_error(treadle.jit(np.fft.fft, backend="cpu")(x), np.fft.fft(x)) < 1.5e-15


@pytest.mark.slow
def test_the_other_axes_may_be_symbolic_and_a_nan_stays_in_its_row():
    compiled = treadle.jit(lambda x: np.fft.irfft(np.fft.rfft(x, 40)), backend="cpu", dynamic=True)
    for rows in (3, 16, 301):
        x = normal(rows, 40, dtype=np.float64)
        x[1, 7] = np.nan
        got = compiled(x)
        assert np.isnan(got).any(1).tolist() == [row == 1 for row in range(rows)]
        np.testing.assert_allclose(np.delete(got, 1, 0), np.delete(x, 1, 0), atol=1e-14)


def scaled_round_trips(length, trips):
    z = Input(TensorType(DType.COMPLEX128, (length,))).output()

    def step(_, value):
        spectrum = ops.multiply(ops.fft(value, 0, length), z)
        return [ops.fft(spectrum, 0, length, inverse=True, scaling=1)]

    return Graph((z,), tuple(ops.loop(step, [z], trips=trips)))


@pytest.mark.slow
def test_a_trip_launches_only_the_transforms():
    z = np.exp(1j * np.arange(144.0))
    compiled = treadle.compile(scaled_round_trips(144, 3), backend="cpu")
    np.testing.assert_allclose(compiled(z)[0], np.fft.ifft(np.fft.fft(z) * z**3), atol=1e-13)
    lowered = compiled.lower(z)
    (loop,) = [step for step in lowered.plan.run if isinstance(step, treadle.ir.Repeat)]
    launches = [step for step in loop.body if isinstance(step, treadle.ir.Launch)]
    assert [lowered.kernels[launch.kernel].ir.label for launch in launches] == ["fourier"] * 4


@pytest.mark.slow
def test_a_loop_over_rows_becomes_one_batch():
    def by_rows(x):
        out = np.zeros(x.shape, complex)
        for i in range(len(x)):
            out[i] = np.fft.fft(x[i])
        return out

    x = normal(300, 15, dtype=np.float64)
    compiled = treadle.jit(by_rows, backend="cpu")
    assert relative_error(compiled(x), np.fft.fft(x)) < 1e-15
    assert compiled.lower(x).plan.is_straight


@pytest.mark.slow
@pytest.mark.parametrize(("name", "length"), [("ifft", 12), ("rfft", 32), ("irfft", 17)])
def test_a_batch_of_transforms_is_one_kernel_on_a_cpu(name, length):
    lowered = treadle.jit(getattr(np.fft, name), backend="cpu").lower(np.ones((8, length)))
    assert [lowered.kernels[launch.kernel].ir.label for launch in lowered.plan.run] == ["fourier"]


@pytest.mark.slow
def test_a_pipeline_without_the_scheduler_uses_the_definition():
    x = normal(3, 6, dtype=np.float64)
    compiled = treadle.jit(np.fft.fft, backend="cpu", pipeline={"remove": ["fourier"]})
    assert "fourier" not in [kernel.ir.label for kernel in compiled.lower(x).kernels]
    assert relative_error(compiled(x), np.fft.fft(x)) < 1e-15


def test_a_length_from_the_data_is_refused():
    x = Input(TensorType(DType.FLOAT32, (8,))).output()
    count = ops.run_time_size(Input(TensorType(DType.INT64, ())).output())
    with pytest.raises(treadle.UnsupportedError, match="known before the program runs"):
        ops.fft(x, 0, count)
