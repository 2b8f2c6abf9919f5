"""The loops over elements, for JAX. Recurrences become scans, and maps become whole arrays."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from .jax_slices import segment_of_each


def over_relaxation(phi, rho, omega, tolerance, max_sweeps):
    def relax_point(left, known):
        up, down, right, source, old = known
        new = old + omega * (0.25 * (up + down + left + right + source) - old)
        return new, new

    def relax_row(up, known):
        row, down, source = known
        points = up[1:-1], down[1:-1], row[2:], source[1:-1], row[1:-1]
        row = row.at[1:-1].set(lax.scan(relax_point, row[0], points)[1])
        return row, row

    def sweep(state):
        _, count, phi = state
        _, rows = lax.scan(relax_row, phi[0], (phi[1:-1], phi[2:], rho[1:-1]))
        return jnp.abs(rows - phi[1:-1]).max(), count + 1, phi.at[1:-1].set(rows)

    start = jnp.inf, 0, phi
    return lax.while_loop(lambda s: (s[0] >= tolerance) & (s[1] < max_sweeps), sweep, start)[1:]


def sparse_forward_solve(data, indices, indptr, b):
    rows = segment_of_each(indptr, len(data))
    below = jnp.where(indices < rows, data, 0)
    return lax.fori_loop(0, len(data), lambda k, x: x.at[rows[k]].add(-below[k] * x[indices[k]]), b)


def edit_distance(s, t):
    def cell(left, known):
        same, up, diagonal = known
        d = jnp.where(same, diagonal, 1 + jnp.minimum(jnp.minimum(up, left), diagonal))
        return d, d

    def row(above, letter):
        _, rest = lax.scan(cell, above[0] + 1, (t == letter, above[1:], above[:-1]))
        return jnp.append(above[0] + 1, rest), None

    return lax.scan(row, jnp.arange(len(t) + 1, dtype=jnp.int32), s)[0][-1]


def time_warp(a, b, window):
    n, m = len(a), len(b)

    def row(i, above):
        def cell(j, cost):
            best = jnp.minimum(jnp.minimum(above[j], cost[j - 1]), above[j - 1])
            return cost.at[j].set((a[i - 1] - b[j - 1]) ** 2 + best)

        first, last = jnp.maximum(1, i - window), jnp.minimum(m, i + window)
        return lax.fori_loop(first, last + 1, cell, jnp.full(m + 1, jnp.inf))

    return jnp.sqrt(lax.fori_loop(1, n + 1, row, jnp.full(m + 1, jnp.inf).at[0].set(0))[m])


def matrix_chain(dims):
    n = len(dims) - 1
    i, k = jnp.arange(n), jnp.arange(n - 1)

    def diagonal(length, tables):
        cost, split = tables
        j = i + length - 1  # JAX drops the writes of the rows for which this is out of range
        q = cost[:, :-1] + cost[1:, j].T + (dims[:-1] * dims[j + 1])[:, None] * dims[1:-1]
        q = jnp.where((i[:, None] <= k) & (k < j[:, None]), q, jnp.iinfo(int).max)
        return cost.at[i, j].set(q.min(axis=1)), split.at[i, j].set(q.argmin(axis=1))

    cost, split = lax.fori_loop(2, n + 1, diagonal, (jnp.zeros((n, n), int),) * 2)
    return cost[0, n - 1], split


def find_root(parent, i):
    def halve(state):
        parent, i, above = state
        grandparent = parent[above]
        parent = parent.at[i].set(grandparent)
        return parent, grandparent, parent[grandparent]

    return lax.while_loop(lambda state: state[1] != state[2], halve, (parent, i, parent[i]))[:2]


def spanning_tree(edges, weights, n):
    order = jnp.argsort(weights)

    def step(state):
        k, trees, total, parent = state
        e = order[k]
        parent, a = find_root(parent, edges[e, 0])
        parent, b = find_root(parent, edges[e, 1])
        return k + 1, trees - (a != b), total + weights[e] * (a != b), parent.at[a].set(b)

    start = 0, n, 0.0, jnp.arange(n)
    _, trees, total, _ = lax.while_loop(lambda s: (s[0] < len(order)) & (s[1] > 1), step, start)
    return total, trees


def first_drawdown(prices, limit):
    def goes_on(state):
        day, peak = state
        return (day < len(prices)) & (prices[day] >= peak * (1 - limit))

    def step(state):
        day, peak = state
        return day + 1, jnp.maximum(peak, prices[day])

    day, _ = lax.while_loop(goes_on, step, (0, prices[0]))
    return jnp.where(day < len(prices), day, -1)


def biquad_cascade(sections, x):
    def section(y, coefficients):
        b0, b1, b2, a1, a2 = coefficients

        def step(z, sample):
            out = b0 * sample + z[0]
            return (b1 * sample - a1 * out + z[1], b2 * sample - a2 * out), out

        return lax.scan(step, (0.0, 0.0), y)[1], None

    return lax.scan(section, x, sections)[0]


def radix_two(x):
    n = len(x)
    bits = n.bit_length() - 1
    index = jnp.arange(n)
    a = x[sum((index >> bit & 1) << (bits - 1 - bit) for bit in range(bits))].astype(complex)
    for half in 2 ** np.arange(bits):
        pairs = a.reshape(-1, 2, half)
        even, odd = pairs[:, 0], jnp.exp(-1j * np.pi * jnp.arange(half) / half) * pairs[:, 1]
        a = jnp.stack([even + odd, even - odd], axis=1)
    return a.reshape(n)


def deposit_charge(x, y, charge, grid):
    ny, nx = grid.shape
    i, j = y.astype(int), x.astype(int)
    fy, fx = y - i, x - j
    grid = grid.at[i, j].add(charge * (1 - fy) * (1 - fx))
    grid = grid.at[i, (j + 1) % nx].add(charge * (1 - fy) * fx)
    grid = grid.at[(i + 1) % ny, j].add(charge * fy * (1 - fx))
    return grid.at[(i + 1) % ny, (j + 1) % nx].add(charge * fy * fx)


def driven_pendulum(start, dt, steps):
    def slope(t, angle, speed):
        return speed, -0.5 * speed - jnp.sin(angle) + 0.6 * jnp.cos(0.7 * t)

    def step(state, n):
        (x, v), t = state, n * dt
        k1x, k1v = slope(t, x, v)
        k2x, k2v = slope(t + dt / 2, x + dt / 2 * k1x, v + dt / 2 * k1v)
        k3x, k3v = slope(t + dt / 2, x + dt / 2 * k2x, v + dt / 2 * k2v)
        k4x, k4v = slope(t + dt, x + dt * k3x, v + dt * k3v)
        x += dt / 6 * (k1x + 2 * k2x + 2 * k3x + k4x)
        v += dt / 6 * (k1v + 2 * k2v + 2 * k3v + k4v)
        return (x, v), (x, v)

    return jnp.stack(lax.scan(step, tuple(start), jnp.arange(steps))[1], axis=1)


def ising(spins, beta, chances):
    n = len(spins)

    def sweep(spins, chance):
        def flip(site, s):
            i, j = site // n, site % n
            cost = 2 * s[i, j] * (s[i - 1, j] + s[(i + 1) % n, j] + s[i, j - 1] + s[i, (j + 1) % n])
            accepted = (cost <= 0) | (chance[i, j] < jnp.exp(-beta * cost))
            return s.at[i, j].set(jnp.where(accepted, -s[i, j], s[i, j]))

        spins = lax.fori_loop(0, n * n, flip, spins)
        return spins, spins.mean()

    spins, magnetisation = lax.scan(sweep, spins, chances)
    return magnetisation, spins


def julia(xs, ys, cx, cy, limit):
    def escape_time(x, y):
        def inside(state):
            n, x, y = state
            return (n < limit) & (x * x + y * y <= 4)

        def step(state):
            n, x, y = state
            return n + 1, x * x - y * y + cx, 2 * x * y + cy

        return lax.while_loop(inside, step, (jnp.int32(0), x, y))[0]

    return lax.map(lambda y: lax.map(lambda x: escape_time(x, y), xs), ys)


def sobel(image):
    kernel = np.array([[-1.0, 0.0, 1.0], [-2.0, 0.0, 2.0], [-1.0, 0.0, 1.0]])
    height, width = image.shape
    gx = gy = 0.0
    for dy, dx in np.ndindex(3, 3):
        pixels = image[dy : height - 2 + dy, dx : width - 2 + dx]
        gx += kernel[dy, dx] * pixels
        gy += kernel[dx, dy] * pixels
    return jnp.pad(jnp.sqrt(gx**2 + gy**2), 1)


def equalise(image):
    seen = jnp.cumsum(jnp.bincount(image.ravel().astype(jnp.int32), length=256))
    return (255 * seen // image.size).astype(jnp.uint8)[image]


def checksum(data):
    def step(crc, byte):
        crc ^= byte
        for _ in range(8):
            crc = jnp.where(crc & 1, (crc >> 1) ^ np.uint32(0xEDB88320), crc >> 1)
        return crc, None

    return ~lax.scan(step, np.uint32(0xFFFFFFFF), data)[0]


def collatz(starts):
    def step(state):
        n, steps = state
        return jnp.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

    lengths = lax.map(lambda n: lax.while_loop(lambda s: s[0] != 1, step, (n, 0))[1], starts)
    return starts[lengths.argmax()], lengths.max()
