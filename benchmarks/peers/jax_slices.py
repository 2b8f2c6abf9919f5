"""The loops over slices, for JAX. Slices of changing length become masks, and maps `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .jax_arrays import repeat


def implicit_sweep(u, r):
    def eliminate(state, row):
        c, d = state
        pivot = 1 + 2 * r + r * c
        state = -r / pivot, (row + r * d) / pivot
        return state, state

    def substitute(below, factors):
        c, d = factors
        row = d - c * below
        return row, row

    _, factors = lax.scan(eliminate, (0.0, u[0]), u[1:-1])
    return u.at[1:-1].set(lax.scan(substitute, u[-1], factors, reverse=True)[1])


def alternating_directions(u, r, steps):
    return repeat(steps, lambda u: implicit_sweep(implicit_sweep(u, r).T, r).T, u)


def back_substitute(u, b):
    def step(k, x):  # the part of `x` that is not yet known is zero
        i = len(b) - 1 - k
        return x.at[i].set((b[i] - u[i] @ x) / u[i, i])

    return lax.fori_loop(0, len(b), step, jnp.zeros_like(b))


def cholesky(a):
    rows = jnp.arange(len(a))

    def step(j, lower):
        column = a[:, j] - lower @ lower[j]
        return lower.at[:, j].set(jnp.where(rows >= j, column / jnp.sqrt(column[j]), 0))

    return lax.fori_loop(0, len(a), step, jnp.zeros_like(a))


def lu_pivoting(a):
    index = jnp.arange(len(a))

    def step(k, state):
        order, a = state
        p = jnp.argmax(jnp.where(index >= k, jnp.abs(a[:, k]), -1))
        order, a = (x.at[k].set(x[p]).at[p].set(x[k]) for x in (order, a))
        factors = jnp.where(index > k, a[:, k] / a[k, k], 0)
        column = jnp.where(index > k, factors, a[:, k])
        a -= jnp.outer(factors, jnp.where(index > k, a[k], 0))
        return order, a.at[:, k].set(column)

    return lax.fori_loop(0, len(a) - 1, step, (index, a))


def householder(a):
    def step(k, r):
        v = jnp.where(jnp.arange(len(r)) >= k, r[:, k], 0)
        v = v.at[k].add(jnp.sign(v[k]) * jnp.linalg.norm(v))
        v /= jnp.linalg.norm(v)
        return r - 2 * jnp.outer(v, v @ r)

    return jnp.triu(lax.fori_loop(0, a.shape[1], step, a)[: a.shape[1]])


def segment_of_each(offsets, length):
    return jnp.repeat(jnp.arange(len(offsets) - 1), jnp.diff(offsets), total_repeat_length=length)


def sparse_power(data, indices, indptr, x, steps):
    rows = segment_of_each(indptr, len(data))

    def step(state):
        y = jax.ops.segment_sum(data * state[1][indices], rows, len(x), indices_are_sorted=True)
        eigenvalue = jnp.linalg.norm(y)
        return eigenvalue, y / eigenvalue

    return repeat(steps, step, (0.0, x))


def segment_means(values, offsets):
    segments = segment_of_each(offsets, len(values))
    sums = jax.ops.segment_sum(values, segments, len(offsets) - 1, indices_are_sorted=True)
    return sums / jnp.diff(offsets)


def knapsack(weights, values, capacity):
    def add(best, item):
        weight, value = item
        shifted = lax.dynamic_slice(jnp.pad(best, (capacity, 0)), [capacity - weight], best.shape)
        better = (jnp.arange(capacity + 1) >= weight) & (shifted + value > best)
        return jnp.where(better, shifted + value, best), better

    def unpack(room, item):
        weight, better = item
        return room - weight * better[room], better[room]

    best, better = lax.scan(add, jnp.zeros(capacity + 1, int), (weights, values))
    return best[capacity], lax.scan(unpack, capacity, (weights, better), reverse=True)[1]


def viterbi(observed, start, transition, emission):
    log_a, log_b = jnp.log(transition), jnp.log(emission)

    def forwards(score, symbol):
        candidates = score[:, None] + log_a
        return candidates.max(axis=0) + log_b[:, symbol], candidates.argmax(axis=0)

    score, came_from = lax.scan(forwards, jnp.log(start) + log_b[:, observed[0]], observed[1:])
    first, rest = lax.scan(lambda s, row: (row[s], s), score.argmax(), came_from, reverse=True)
    return jnp.append(first, rest), score.max()


def dijkstra(lengths, source):
    n = len(lengths)

    def nearest(visited, distance):
        waiting = jnp.where(visited, jnp.inf, distance)
        return waiting.min(), waiting.argmin()

    def step(state):
        (least, u), visited, distance, previous = state
        visited = visited.at[u].set(True)
        through = least + lengths[u]
        shorter = ~visited & (through < distance)
        distance = jnp.where(shorter, through, distance)
        return nearest(visited, distance), visited, distance, jnp.where(shorter, u, previous)

    known = jnp.zeros(n, bool), jnp.full(n, jnp.inf).at[source].set(0)
    start = nearest(*known), *known, jnp.full(n, -1)
    return lax.while_loop(lambda state: jnp.isfinite(state[0][0]), step, start)[2:]


def adaptive_filter(x, desired, taps, rate):
    def step(w, n):
        recent = lax.dynamic_slice(x, [n - taps], [taps])[::-1]
        error = desired[n] - w @ recent
        return w + rate * error * recent / (1e-6 + recent @ recent), error

    w, errors = lax.scan(step, jnp.zeros(taps), jnp.arange(taps, len(x)))
    return w, jnp.pad(errors, (taps, 0))


def spectrogram(x, size, hop):
    def power(i):
        frame = lax.dynamic_slice(x, [i * hop], [size])
        return jnp.abs(jnp.fft.rfft((frame - frame.mean()) * np.hanning(size))) ** 2

    return 10 * jnp.log10(jax.vmap(power)(jnp.arange(1 + (len(x) - size) // hop)) + 1e-3)


def lennard_jones(position, box, cutoff):
    def on_one(i):  # every pair is met twice
        d = position[i] - position
        d -= box * jnp.round(d / box)
        r2 = jnp.where(jnp.arange(len(position)) == i, jnp.inf, (d * d).sum(axis=1))
        inverse6 = jnp.where(r2 < cutoff**2, 1 / r2**3, 0.0)
        pair = (24 * inverse6 * (2 * inverse6 - 1) / r2)[:, None] * d
        return pair.sum(axis=0), 2 * jnp.sum(inverse6 * (inverse6 - 1))

    force, energy = lax.map(on_one, jnp.arange(len(position)))
    return force, energy.sum()


def over_grid(function, height, width):
    """`function(i, j)` at every point. The two new axes come first."""
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(jnp.arange(height), jnp.arange(width))


def patch_energy(image, size):
    def energy(i, j):
        return (lax.dynamic_slice(image, (i, j), (size, size)) ** 2).sum()

    return over_grid(energy, image.shape[0] - size, image.shape[1] - size)


def convolution_layer(x, filters, bias, stride):
    k = filters.shape[2]
    padded = jnp.pad(x, ((0, 0), (0, 0), (k // 2, k // 2), (k // 2, k // 2)))

    def pixel(i, j):
        patch = lax.dynamic_slice(padded, (0, 0, i * stride, j * stride), (*x.shape[:2], k, k))
        return jnp.sum(patch[:, None] * filters, axis=(2, 3, 4)) + bias

    out = over_grid(pixel, x.shape[2] // stride, x.shape[3] // stride)
    return jnp.maximum(out.transpose(2, 3, 0, 1), 0)


def max_pool_gradient(x, upstream, size):
    batch, height, width, channels = upstream.shape
    windows = x.reshape(batch, height, size, width, size, channels)
    top = windows.max(axis=(2, 4), keepdims=True)
    gradient = (windows == top) * upstream.reshape(top.shape)
    return top.reshape(upstream.shape), gradient.reshape(x.shape)
