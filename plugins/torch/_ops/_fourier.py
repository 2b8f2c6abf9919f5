"""Fourier transforms. Those of `torch.fft`, and `torch.stft`, all come down to these three ops."""

from collections.abc import Sequence

from treadle import ops
from treadle.ir import Index, Value
from treadle.plugins.torch._ops._formulas import Table
from treadle.plugins.torch._steps import Call

converts = Table()


@converts("_fft_c2c")
def _complex(call: Call, x: Value, axes: Sequence[int], normalisation: int, forward: bool) -> Value:
    """`normalisation` is 0, 1 or 2, to divide by 1, by the root of the length, or by the length."""
    for axis in reversed(axes):
        x = ops.fft(x, axis, x.shape[axis], inverse=not forward, scaling=normalisation / 2)
    return x


@converts("_fft_r2c")
def _from_real(
    call: Call, x: Value, axes: Sequence[int], normalisation: int, onesided: bool
) -> Value:
    *others, last = axes
    x = ops.fft(x, last, x.shape[last], onesided=onesided, scaling=normalisation / 2)
    return _complex(call, x, others, normalisation, forward=True)


@converts("_fft_c2r")
def _to_real(call: Call, x: Value, axes: Sequence[int], normalisation: int, length: Index) -> Value:
    *others, last = axes
    x = _complex(call, x, others, normalisation, forward=False)
    return ops.fft(x, last, length, inverse=True, onesided=True, scaling=normalisation / 2)
