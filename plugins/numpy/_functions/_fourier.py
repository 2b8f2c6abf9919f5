"""The functions of `numpy.fft`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import DType, Index, Value, is_run_time, specialise
from treadle.plugins.numpy._functions._operands import (
    Converters,
    array_of,
    extent,
    listed,
    one_axis,
    whole_numbers,
)
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._sizes import from_index

# The power of the length by which a forward transform divides. The inverse one takes the rest.
_SCALINGS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _signal(trace: Trace, a: Any) -> Value:
    value = trace.value(a)
    return value if value.dtype.kind in "fc" else ops.cast(value, DType.FLOAT64)


def _transform(
    value: Value, n: Any, axis: Any, norm: Any, *, inverse: bool, onesided: bool = False
) -> Value:
    if not isinstance(norm, str | None) or norm not in _SCALINGS:
        raise InputError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    if onesided and not inverse and value.dtype.kind == "c":
        raise InputError(f"a transform of a real signal cannot take {value.dtype}")
    axis = one_axis(value, axis)
    length: Index = value.shape[axis]
    if n is not None:
        length = extent(n, "the length of a transform")
    elif inverse and onesided:
        length = 2 * (length - 1)
    scaling = 1 - _SCALINGS[norm] if inverse else _SCALINGS[norm]
    result = ops.fft(value, axis, length, inverse=inverse, onesided=onesided, scaling=scaling)
    return result if result.dtype.kind == "c" else ops.cast(result, value.dtype.real)


def _along_one_axis(*, inverse: bool, onesided: bool) -> Callable[..., Value]:
    def convert(trace: Trace, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Value:
        return _transform(_signal(trace, a), n, axis, norm, inverse=inverse, onesided=onesided)

    return convert


def _opposite(norm: Any) -> Any:
    return {None: "forward", "backward": "forward", "forward": "backward"}.get(norm, norm)


def _hfft(trace: Trace, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Value:
    half = ops.conjugate(_signal(trace, a))
    return _transform(half, n, axis, _opposite(norm), inverse=True, onesided=True)


def _ihfft(trace: Trace, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Value:
    half = _transform(_signal(trace, a), n, axis, _opposite(norm), inverse=False, onesided=True)
    return ops.conjugate(half)


def _along_axes(default_axes: Any, *, inverse: bool, onesided: bool) -> Callable[..., Value]:
    def convert(
        trace: Trace, a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None
    ) -> Value:
        value = _signal(trace, a)
        if axes is None:
            axes = range(-len(value.shape if s is None else s), 0)
        axes = [one_axis(value, axis) for axis in whole_numbers(axes)]
        lengths = [None] * len(axes) if s is None else listed(s)
        if len(lengths) != len(axes) or (onesided and not axes):
            raise InputError(f"{len(lengths)} lengths do not fit {len(axes)} axes")
        for k, (n, axis) in enumerate(zip(lengths, axes, strict=True)):
            is_halved = inverse and onesided and k == len(axes) - 1
            is_whole = not is_halved if s is None else n is not None and extent(n) == -1
            if is_whole:
                lengths[k] = from_index(trace, value.shape[axis])
        # The real side of a one-sided transform is along the last of the axes.
        order = range(len(axes)) if inverse and onesided else reversed(range(len(axes)))
        for k in order:
            is_real = onesided and k == len(axes) - 1
            value = _transform(value, lengths[k], axes[k], norm, inverse=inverse, onesided=is_real)
        return value if axes else trace.value(a)

    return convert


def _shift(direction: int) -> Callable[..., Any]:
    def convert(trace: Trace, x: Any, axes: Any = None) -> Any:
        value = trace.value(x)
        axes = range(len(value.shape)) if axes is None else whole_numbers(axes)
        halves = [value.shape[one_axis(value, axis)] // 2 for axis in axes]
        shifts = [from_index(trace, direction * half) for half in halves]
        return np.roll(array_of(trace, value), shifts, tuple(axes))

    return convert


def _frequencies(*, onesided: bool) -> Callable[..., Any]:
    def convert(trace: Trace, n: Any, d: Any = 1.0) -> Any:
        count = extent(n, "the length of a transform")
        if not is_run_time(count) and (count := specialise(count)) < 1:
            raise InputError(f"a Fourier transform needs at least one point, not {count}")
        numbers = array_of(trace, ops.arange(count // 2 + 1 if onesided else count))
        length = from_index(trace, count)
        if not onesided:
            numbers = np.where(2 * numbers < length, numbers, numbers - length)
        return numbers * (1.0 / (length * d))

    return convert


def _transforms() -> Converters:
    table: Converters = {}
    for prefix in ("", "i", "r", "ir"):
        inverse, onesided = "i" in prefix, "r" in prefix
        table[f"fft.{prefix}fft"] = _along_one_axis(inverse=inverse, onesided=onesided)
        table[f"fft.{prefix}fft2"] = _along_axes((-2, -1), inverse=inverse, onesided=onesided)
        table[f"fft.{prefix}fftn"] = _along_axes(None, inverse=inverse, onesided=onesided)
    return table


CONVERTERS: Converters = _transforms() | {
    "fft.hfft": _hfft,
    "fft.ihfft": _ihfft,
    "fft.fftshift": _shift(1),
    "fft.ifftshift": _shift(-1),
    "fft.fftfreq": _frequencies(onesided=False),
    "fft.rfftfreq": _frequencies(onesided=True),
}
