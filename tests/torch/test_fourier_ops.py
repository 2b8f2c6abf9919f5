"""`torch.fft` and `torch.stft` compile whole."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.slow


def test_transforms_agree_with_torch(compiled):
    def function(x, z):
        fft = torch.fft
        forward = fft.fft(x), fft.rfft2(x, norm="ortho"), fft.fft(z, 7, 0, "forward"), fft.fftn(z)
        return *forward, fft.ifft(x), fft.ifft2(z), fft.irfft(z, 9), fft.irfftn(z, dim=(2, 0))

    x, z = torch.randn(3, 4, 34).double(), torch.randn(3, 4, 6, dtype=torch.complex128)
    assert_close(compiled(function, backend="reference")(x, z), function(x, z))


def test_a_spectrogram_agrees_with_torch(compiled):
    def function(x, window):
        return torch.stft(x, 64, 16, window=window, return_complex=True).abs() ** 2

    x, window = torch.randn(2, 300).double(), torch.hann_window(64).double()
    assert_close(compiled(function)(x, window), function(x, window))
