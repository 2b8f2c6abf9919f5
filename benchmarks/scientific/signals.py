"""Recurrences, filters and Fourier transforms."""

import numpy as np

from .table import ARRAYS, SCALARS, SLICES, inputs


def first_drawdown(prices, limit):
    """Iteration over an array, `continue`, and an early `return`."""
    peak = prices[0]
    for day, price in enumerate(prices):
        if price > peak:
            peak = price
            continue
        if price < peak * (1 - limit):
            return day
    return -1


@inputs(first_drawdown, SCALARS, small=(3000, 0.04), large=(600_000, 0.2))
def _(random, days, limit):
    returns = random.normal(1e-4, 1e-3, days)
    returns[days * 9 // 10 :] -= 1e-3  # the fall comes late, so that most days are read
    return np.exp(np.cumsum(returns)), limit


def split_step(psi, potential, steps):
    """Complex numbers and FFTs."""
    k = 2 * np.pi * np.fft.fftfreq(psi.size)
    for _ in range(steps):
        psi = np.fft.ifft(np.exp(-0.05j * k**2) * np.fft.fft(psi * np.exp(-0.1j * potential)))
    return abs(psi) ** 2


@inputs(split_step, ARRAYS, small=(60, 25), large=(3000, 400))
def _(random, n, steps):
    return np.exp(-(np.linspace(-9, 9, n) ** 2)).astype(complex), random.random(n), steps


def kalman(observations, f, h):
    """Small matrices, `linalg`, and a list that grows in the loop."""
    x, p, track = np.zeros(4), np.eye(4), []
    for z in observations:
        x, p = f @ x, f @ p @ f.T + 0.01 * np.eye(4)
        gain = np.linalg.solve(h @ p @ h.T + np.eye(2), h @ p).T
        x, p = x + gain @ (z - h @ x), p - gain @ h @ p
        track.append(x)
    return np.array(track)


@inputs(kalman, ARRAYS, small=(40,), large=(3000,))
def _(random, n):
    return random.random((n, 2)), np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4)


def biquad_cascade(sections, x):
    """Second-order filters in series, in transposed direct form."""
    y = x.copy()
    for b0, b1, b2, a1, a2 in sections:
        z1 = z2 = 0.0
        for n in range(len(y)):
            sample = y[n]
            out = b0 * sample + z1
            z1 = b1 * sample - a1 * out + z2
            z2 = b2 * sample - a2 * out
            y[n] = out
    return y


@inputs(biquad_cascade, SCALARS, small=(500,), large=(40_000,))
def _(random, n):
    radius, angle = np.linspace(0.5, 0.9, 4), np.linspace(0.3, 0.6, 4)
    poles = np.column_stack([-2 * radius * np.cos(angle), radius**2])
    return np.hstack([np.tile([0.05, 0.1, 0.05], (4, 1)), poles]), random.normal(size=n)


def adaptive_filter(x, desired, taps, rate):
    """Normalised least mean squares."""
    w = np.zeros(taps)
    errors = np.zeros(len(x))
    for n in range(taps, len(x)):
        recent = x[n - taps : n][::-1]
        errors[n] = desired[n] - w @ recent
        w += rate * errors[n] * recent / (1e-6 + recent @ recent)
    return w, errors


@inputs(adaptive_filter, SLICES, small=(200, 12), large=(20_000, 64))
def _(random, n, taps):
    x = random.normal(size=n)
    return x, np.convolve(x, [0, 0.7, -0.4, 0.2])[:n] + 0.01 * random.normal(size=n), taps, 0.5


def spectrogram(x, size, hop):
    """Power in decibels, a frame at a time."""
    window = np.hanning(size)
    frames = 1 + (len(x) - size) // hop
    power = np.empty((frames, size // 2 + 1))
    for i in range(frames):
        frame = x[i * hop : i * hop + size]
        power[i] = np.abs(np.fft.rfft((frame - frame.mean()) * window)) ** 2
    return 10 * np.log10(power + 1e-3)


@inputs(spectrogram, SLICES, small=(600, 40, 16), large=(480_000, 400, 160))
def _(random, n, size, hop):
    return np.sin(1e-6 * np.arange(n) ** 2) + random.normal(size=n), size, hop


def radix_two(x):
    """The textbook's fast Fourier transform: bit reversal, then butterflies."""
    n = len(x)
    a = x.astype(np.complex128)
    j = 0
    for i in range(1, n):
        bit = n >> 1
        while j & bit:
            j ^= bit
            bit >>= 1
        j ^= bit
        if i < j:
            a[i], a[j] = a[j], a[i]
    size = 2
    while size <= n:
        half = size // 2
        root = np.exp(-2j * np.pi / size)
        for start in range(0, n, size):
            w = 1 + 0j
            for k in range(start, start + half):
                even, odd = a[k], w * a[k + half]
                a[k], a[k + half] = even + odd, even - odd
                w *= root
        size *= 2
    return a


@inputs(radix_two, SCALARS, small=(256,), large=(16_384,))
def _(random, n):
    return (random.normal(size=n),)
