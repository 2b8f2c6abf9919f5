"""The Fourier transforms that front ends call."""

from treadle._errors import InputError, UnsupportedError
from treadle.ir import Index, Value, is_run_time, specialise
from treadle.ops import _parts
from treadle.ops._composites import stack
from treadle.ops._elementwise import cast, widen
from treadle.ops._fourier._algorithms import (
    fit_length,
    inverse_real_transform,
    inverse_transform,
    real_transform,
    transform,
)
from treadle.ops._fourier._planes import Planes
from treadle.ops._views import normalise_axis, take_one


def fft(
    signal: Value,
    axis: int,
    length: Index,
    *,
    inverse: bool = False,
    onesided: bool = False,
    scaling: float = 0,
) -> Value:
    """The Fourier transform of real or complex floats along an axis, in n log n time.

    The axis is first cut or padded with zeros to fit `length`, which is specialised. The options
    give NumPy's `fft`, `ifft`, `rfft` and `irfft`, but the result is divided by `length**scaling`.
    """
    axis = normalise_axis(axis, len(signal.shape))
    if signal.dtype.kind not in "fc":
        raise InputError(f"a Fourier transform takes floats, not {signal.dtype}")
    if is_run_time(length):
        raise UnsupportedError(
            "the length of a Fourier transform must be known before the program runs, and cannot"
            " follow the data or a loop's counter. Give it a fixed length, to which it is padded."
        )
    if (length := specialise(length)) < 1:
        raise InputError(f"a Fourier transform needs at least one point, not {length}")
    frequencies, scale = length // 2 + 1 if onesided else length, length**-scaling
    signal = fit_length(widen(signal), axis, frequencies if inverse else length)
    planes = Planes(_parts.real(signal), _parts.imag(signal))
    if inverse and onesided:
        return inverse_real_transform(planes, axis, length, scale)
    planes = planes.scaled(scale)  # first, so that the last kernel has only to store its results
    if signal.dtype.kind == "c":
        result = (inverse_transform if inverse else transform)(planes, axis)
    else:
        result = real_transform(planes.real, axis, frequencies)
        result = result.conjugate() if inverse else result
    return _parts.complex(*(fit_length(part, axis, frequencies) for part in result))


def dft(
    signal: Value, axis: int, length: int, *, inverse: bool = False, onesided: bool = False
) -> Value:
    """`fft` in ONNX's form: the last axis holds the real part, and the imaginary one if any.

    The inverse transforms divide by `length`.
    """
    rank = len(signal.shape)
    if (axis := normalise_axis(axis, rank)) == rank - 1:
        raise InputError("the last axis holds the real and imaginary parts")
    if (count := specialise(signal.shape[-1])) not in (1, 2):
        raise InputError(f"the last axis of the signal must have length 1 or 2, not {count}")
    given = [take_one(signal, -1, k) for k in range(count)]
    numbers = _parts.complex(*given) if count == 2 else given[0]
    result = fft(numbers, axis, length, inverse=inverse, onesided=onesided, scaling=int(inverse))
    parts = [_parts.real(result), _parts.imag(result)] if result.dtype.kind == "c" else [result]
    return cast(stack(parts, -1), signal.dtype)
