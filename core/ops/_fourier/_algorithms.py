"""Reduce a transform of any length, complex or real, to short complex ones.

Everything between the short transforms is elementwise ops and views, which fuse into their kernels.
No transform here divides by its length by itself.
"""

import itertools
import math
from collections.abc import Callable

from treadle.ir import Index, Mask, Value, at_least, at_most, below, product
from treadle.ops._arithmetic import add, multiply, subtract
from treadle.ops._composites import stack
from treadle.ops._elementwise import constant
from treadle.ops._fourier._planes import Planes, roots_of_unity
from treadle.ops._fourier._short import Fourier
from treadle.ops._views import broadcast_to, expand_dims, reshape, swap_axes, view

_LONGEST = 1024  # one vector of such transforms stays in the second-level cache
_LARGEST_PRIME = 127  # a factor costs its size for each element; past this, Bluestein's method wins
_SHORTEST_SPLIT = 64
_LEAST_COLUMNS = 4  # transforms side by side, to fill the lanes of a vector
_SHORTEST_PACKED = 32  # below this, untangling a real signal costs more than it saves


def transform(signal: Planes, axis: int) -> Planes:
    """The forward transform along an axis of constant length."""
    length, shape = _length(signal.real, axis), signal.real.shape
    if length == 1:
        return signal
    if _has_large_prime(length):
        return _bluestein(signal, axis)
    columns = product(shape[:axis] + shape[axis + 1 :])
    is_alone = isinstance(columns, int) and columns < _LEAST_COLUMNS
    splits = length > _LONGEST or (is_alone and length >= _SHORTEST_SPLIT)
    if splits and (rows := _first_factor(length)) > 1:
        return _four_step(signal, axis, rows)
    return Planes(*Fourier(*signal, axis).outputs)


def inverse_transform(spectrum: Planes, axis: int) -> Planes:
    """It has the kernels of the forward transform."""
    return transform(spectrum.swapped(), axis).swapped()


def _length(part: Value, axis: int) -> int:
    length = part.shape[axis]
    assert isinstance(length, int)
    return length


def _has_large_prime(length: int) -> bool:
    for factor in range(2, _LARGEST_PRIME + 1):
        while length % factor == 0:
            length //= factor
    return length > 1


def _first_factor(length: int) -> int:
    """A factor near the square root, or the cube root and so on if that would be too long."""
    steps = next(k for k in itertools.count(2) if length <= _LONGEST**k)
    factors = [f for f in range(2, min(length - 1, _LONGEST) + 1) if length % f == 0]
    return min(factors, key=lambda f: abs(math.log(f) - math.log(length) / steps), default=1)


def _with_axis(part: Value, axis: int, *extents: Index) -> list[Index]:
    return [*part.shape[:axis], *extents, *part.shape[axis + 1 :]]


def _along(table: Planes, like: Value, axis: int) -> Planes:
    """A table that broadcasts against an array, with its last axis on `axis`."""
    return table.map(lambda part: expand_dims(part, range(axis + 1 - len(like.shape), 0)))


def _four_step(signal: Planes, axis: int, rows: int) -> Planes:
    """Cooley and Tukey's split of a signal into a matrix.

    Transform the columns, transpose, multiply by twiddle factors, and transform the new columns.
    """
    length, dtype = _length(signal.real, axis), signal.real.dtype
    columns = length // rows
    matrix = signal.map(lambda part: reshape(part, _with_axis(part, axis, rows, columns)))
    turned = transform(matrix, axis).map(lambda part: swap_axes(part, axis, axis + 1))
    twiddles = roots_of_unity(length, [columns, rows], lambda j, k: j * k, dtype)
    spectrum = transform(turned.times(_along(twiddles, turned.real, axis + 1)), axis)
    return spectrum.map(lambda part: reshape(part, signal.real.shape))


def _bluestein(signal: Planes, axis: int) -> Planes:
    """The transform as a convolution with a chirp, since `2jk = j*j + k*k - (k - j)**2`.

    The convolution may be padded, so it takes transforms of a convenient length.
    """
    length, dtype = _length(signal.real, axis), signal.real.dtype
    padded = _convenient_length(2 * length - 1)
    chirp = roots_of_unity(2 * length, [length], lambda j: j * j, dtype)

    def wrapped(part: Value) -> Value:
        """Entries from `-length` to `length`, with the negative ones at the end."""
        end = view(
            part,
            [padded],
            lambda at: [padded - at[0]],
            lambda at: at_least(at[0], padded - length + 1),
        )
        return multiply(add(fit_length(part, 0, padded), end), 1 / padded)

    response = transform(chirp.conjugate().map(wrapped), 0)
    # With the padding in place, the products with the chirp fuse into the transforms.
    signal = signal.map(lambda part: fit_length(part, axis, padded))
    chirp = chirp.map(lambda part: fit_length(part, 0, padded))
    chirp, response = (_along(table, signal.real, axis) for table in (chirp, response))
    convolved = inverse_transform(transform(signal.times(chirp), axis).times(response), axis)
    return convolved.times(chirp).map(lambda part: fit_length(part, axis, length))


def _convenient_length(least: int) -> int:
    """The least multiple of 16 that is enough, and has no prime factor above 5."""
    odd: list[int] = [3**a * 5**b for a in range(3) for b in range(4)]
    return min(part << max(4, math.ceil(math.log2(least / part))) for part in odd)


def _select(
    part: Value,
    axis: int,
    count: int,
    place: Callable[[Index], Index],
    mask: Callable[[Index], Mask] = lambda _: (),
) -> Value:
    """`out[k] = part[place(k)]` along an axis where `mask(k)` holds, and zero elsewhere."""
    return view(
        part,
        _with_axis(part, axis, count),
        lambda at: [*at[:axis], place(at[axis]), *at[axis + 1 :]],
        lambda at: mask(at[axis]),
    )


def fit_length(part: Value, axis: int, length: int) -> Value:
    """Cut an axis short, or pad it with zeros."""
    return _select(part, axis, length, lambda k: k, lambda k: below(k, part.shape[axis]))


def real_transform(signal: Value, axis: int, count: int) -> Planes:
    """The first `count` frequencies of a real signal.

    The even and the odd samples are the two parts of a complex signal of half the length. Their
    transforms are the symmetric and the antisymmetric part of its transform.
    """
    length = _length(signal, axis)
    half = length // 2
    if length % 2 or length < _SHORTEST_PACKED:
        zeros = broadcast_to(constant(0, signal.dtype), signal.shape)
        return transform(Planes(signal, zeros), axis).map(lambda p: fit_length(p, axis, count))
    samples = (
        _select(signal, axis, half, place) for place in (lambda k: 2 * k, lambda k: 2 * k + 1)
    )
    packed = transform(Planes(*samples), axis)
    a, b = packed.map(lambda part: _select(part, axis, count, lambda k: k % half))
    c, d = packed.map(lambda part: _select(part, axis, count, lambda k: (length - k) % half))
    even, odd = Planes(add(a, c), subtract(b, d)), Planes(add(b, d), subtract(c, a))
    twiddles = _along(roots_of_unity(length, [count], lambda k: k, signal.dtype), signal, axis)
    return even.plus(odd.times(twiddles)).scaled(0.5)


def inverse_real_transform(spectrum: Planes, axis: int, length: int, scale: float) -> Value:
    """`scale` times the real signal of this length, from its first `length // 2 + 1` frequencies.

    The imaginary parts of the first frequency and the middle one are ignored.
    """
    half = length // 2
    imag = _select(
        spectrum.imag,
        axis,
        half + 1,
        lambda k: k,
        lambda k: at_least(k, 1) + at_most(k, (length - 1) // 2),
    )
    spectrum = Planes(spectrum.real, imag)
    if length % 2 or length < _SHORTEST_PACKED:
        mirrored = spectrum.map(
            lambda p: _select(
                p, axis, length, lambda k: length - k, lambda k: at_least(k, half + 1)
            )
        )
        whole = spectrum.map(lambda part: fit_length(part, axis, length)).plus(mirrored.conjugate())
        return inverse_transform(whole.scaled(scale), axis).real
    low = spectrum.map(lambda part: fit_length(part, axis, half))
    high = spectrum.map(lambda part: _select(part, axis, half, lambda k: half - k)).conjugate()
    # The odd samples' twiddle factors, times the 1j that makes those the imaginary part.
    twiddles = roots_of_unity(length, [half], lambda k: k, imag.dtype).swapped()
    packed = low.plus(high).plus(low.minus(high).times(_along(twiddles, imag, axis)))
    samples = stack(inverse_transform(packed.scaled(scale), axis), axis + 1)
    return reshape(samples, _with_axis(imag, axis, length))
