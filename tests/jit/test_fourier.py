"""The functions of `numpy.fft` give NumPy's results, with all their options."""

import numpy as np
import pytest
from targets import normal, relative_error

import treadle
from treadle.plugins.numpy import SECTIONS

CALLS = [
    "fft(z), ifft(z), fft(x), ifft(x), fft(z, 1), fft(i), fft(i > 0), fft(f), ifft(c)",
    "fft(z, 7, 0), ifft(z, 50, norm='ortho'), fft(x, 33, 1, 'forward'), fft(z, 131), ifft(z, 1100)",
    "rfft(x), rfft(x, 35), rfft(x, 4, 0), rfft(x, 64, 1, 'ortho'), rfft(f), rfft(i), rfft(x, 262)",
    "irfft(z), irfft(z, 35), irfft(z, 2), irfft(z, 1), irfft(z, 40, 1, 'forward'), irfft(x)",
    "hfft(z), hfft(z, 9, 0, 'ortho'), ihfft(x), ihfft(x, 5, 1, 'forward'), hfft(c)",
    "fft2(z), ifft2(z, (4, 9)), rfft2(x, axes=(2, 0)), irfft2(z), irfft2(z, (-1, 7), norm='ortho')",
    "fftn(x), ifftn(z, axes=[1]), rfftn(x, (2, 6), (0, 1)), irfftn(z), fftn(z, axes=(1, 1))",
    "fftshift(z), ifftshift(x), fftshift(i, 1), ifftshift(x, (0, -1))",
    "fftfreq(len(x)), fftfreq(x.shape[-1], d), rfftfreq(len(x), x[0, 0, 0]), rfftfreq(x.shape[2])",
]


def arguments():
    x, y = (normal(3, 5, 36, seed=seed, dtype=np.float64) for seed in (0, 1))
    z = x + 1j * y
    return x, z, x.astype(np.float32), z.astype(np.complex64), (9 * x).astype(np.int16), 0.25


def check(function, *given, **options):
    results = treadle.jit(function, backend="reference", **options)(*given)
    for number, (got, wanted) in enumerate(zip(results, function(*given), strict=True)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), number
        is_single = wanted.real.dtype == np.float32
        assert relative_error(got, wanted) < (5e-7 if is_single else 2e-15), number


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("text", CALLS, ids=lambda text: text[:20])
def test_a_function_matches_numpy(text, dynamic):
    names = {name: getattr(np.fft, name) for name in np.fft.__all__}
    check(eval(f"lambda x, z, f, c, i, d: ({text})", names), *arguments(), dynamic=dynamic)


def test_every_function_is_called():
    called = {call.rpartition(" ")[2] for text in CALLS for call in text.split("(")}
    assert {name.removeprefix("fft.") for name in SECTIONS["Fourier transforms"]} <= called


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.fft.fft(x, 0), "at least one point"),
        (lambda x: np.fft.irfft(x[:1]), "at least one point"),
        (lambda x: np.fft.fft(x, norm="unit"), "norm must be"),
        (lambda x: np.fft.fft2(x), "axis -2 is out of range"),
        (lambda x: np.fft.rfft(np.fft.fft(x)), "real signal"),
        (lambda x: np.fft.fftn(x, (2, 2), (0,)), "do not fit"),
    ],
)
def test_what_numpy_refuses_is_an_error(function, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.jit(function, backend="reference")(np.ones(4))


def test_scipys_functions_compile_and_are_not_traced_again(caplog):
    fft = pytest.importorskip("scipy.fft")

    def function(x):
        shifted = fft.fftshift(fft.fft2(x, workers=2))
        return shifted, fft.irfft(x=fft.rfft(x) * fft.rfftfreq(36)), fft.ifft(x, 4, 0, None, False)

    check(function, arguments()[0])
    assert not caplog.records
