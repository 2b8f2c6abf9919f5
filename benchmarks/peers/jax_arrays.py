"""The whole-array programs, for JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scientific.integers import count_bits


def repeat(times, step, state):
    return lax.fori_loop(0, times, lambda _, state: step(state), state)


def around(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


def diffuse(u, steps):
    def step(u):
        return u.at[1:-1, 1:-1].set(u[1:-1, 1:-1] + 0.2 * (around(u) - 4 * u[1:-1, 1:-1]))

    return repeat(steps, step, u)


def wave_3d(u, u_old, speed, dt, steps):
    courant2 = (speed[1:-1, 1:-1, 1:-1] * dt) ** 2

    def step(buffers):
        u_old, u, u_new = buffers
        centre = u[1:-1, 1:-1, 1:-1]
        laplacian = (
            u[2:, 1:-1, 1:-1]
            + u[:-2, 1:-1, 1:-1]
            + u[1:-1, 2:, 1:-1]
            + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:]
            + u[1:-1, 1:-1, :-2]
            - 6 * centre
        )
        inner = 2 * centre - u_old[1:-1, 1:-1, 1:-1] + courant2 * laplacian
        return u, u_new.at[1:-1, 1:-1, 1:-1].set(inner), u_old

    # Three steps in a trip bring each buffer back to its place, which saves XLA from copying them.
    state = (u_old, u, jnp.zeros_like(u))
    buffers = lax.fori_loop(0, steps, lambda _, state: step(state), state, unroll=3)
    return buffers[1], buffers[(1 - steps) % 3], buffers[-steps % 3]


def driven_cavity(psi, omega, viscosity, dt, steps, sweeps):
    h = 1 / (psi.shape[0] - 1)

    def step(state):
        psi, omega = state
        source = h**2 * omega[1:-1, 1:-1]
        psi = repeat(sweeps, lambda p: p.at[1:-1, 1:-1].set(0.25 * (around(p) + source)), psi)
        omega = omega.at[0].set(-2 * psi[1] / h**2).at[-1].set(-2 * psi[-2] / h**2 - 2 / h)
        omega = omega.at[:, 0].set(-2 * psi[:, 1] / h**2).at[:, -1].set(-2 * psi[:, -2] / h**2)
        u = (psi[2:, 1:-1] - psi[:-2, 1:-1]) / (2 * h)
        v = -(psi[1:-1, 2:] - psi[1:-1, :-2]) / (2 * h)
        across, along = omega[1:-1, 2:] - omega[1:-1, :-2], omega[2:, 1:-1] - omega[:-2, 1:-1]
        advection = (u * across + v * along) / (2 * h)
        diffusion = (around(omega) - 4 * omega[1:-1, 1:-1]) / h**2
        inner = omega[1:-1, 1:-1] + dt * (viscosity * diffusion - advection)
        return psi, omega.at[1:-1, 1:-1].set(inner)

    return repeat(steps, step, (psi, omega))


def lax_friedrichs(q, flux_x, flux_y, ratio):
    mean = (jnp.roll(q, 1, 0) + jnp.roll(q, -1, 0) + jnp.roll(q, 1, 1) + jnp.roll(q, -1, 1)) / 4
    across = jnp.roll(flux_x, -1, 1) - jnp.roll(flux_x, 1, 1)
    along = jnp.roll(flux_y, -1, 0) - jnp.roll(flux_y, 1, 0)
    return mean - ratio / 2 * (across + along)


def shallow_water(h, dx, end_time):
    g = 9.81

    def step(state):
        t, h, hu, hv = state
        u, v = hu / h, hv / h
        dt = 0.4 * dx / jnp.max(jnp.sqrt(u**2 + v**2) + jnp.sqrt(g * h))
        pressure = 0.5 * g * h**2
        return (
            t + dt,
            lax_friedrichs(h, hu, hv, dt / dx),
            lax_friedrichs(hu, hu * u + pressure, hu * v, dt / dx),
            lax_friedrichs(hv, hv * u, hv * v + pressure, dt / dx),
        )

    start = 0.0, h, jnp.zeros_like(h), jnp.zeros_like(h)
    t, h, _, _ = lax.while_loop(lambda state: state[0] < end_time, step, start)
    return h, t


def burgers_spectral(u, viscosity, dt, steps):
    n = len(u)
    k = np.fft.rfftfreq(n, 1 / n)
    keep = k < n / 3

    def tendency(u_hat):
        field = jnp.fft.irfft(u_hat, n)
        return -0.5j * k * keep * jnp.fft.rfft(field**2) - viscosity * k**2 * u_hat

    def step(u_hat):
        return u_hat + dt * tendency(u_hat + 0.5 * dt * tendency(u_hat))

    return jnp.fft.irfft(repeat(steps, step, jnp.fft.rfft(u)), n)


def conjugate_gradients(a, b, tolerance):
    def step(state):
        norm, count, x, r, p = state
        q = a @ p
        length = norm / (p @ q)
        x, r = x + length * p, r - length * q
        return r @ r, count + 1, x, r, r + r @ r / norm * p

    start = b @ b, 0, jnp.zeros_like(b), b, b
    _, count, x, _, _ = lax.while_loop(lambda s: (s[0] > tolerance) & (s[1] < 1000), step, start)
    return x, count


def pagerank(sources, targets, n, damping, tolerance):
    degree = jnp.bincount(sources, length=n)

    def step(state):
        count, _, rank = state
        received = jnp.zeros(n).at[targets].add((rank / jnp.maximum(degree, 1))[sources])
        new_rank = (1 - damping) / n + damping * (received + rank.sum(where=degree == 0) / n)
        return count + 1, jnp.abs(new_rank - rank).sum(), new_rank

    start = 0, jnp.inf, jnp.full(n, 1 / n)
    return lax.while_loop(lambda s: (s[0] < 200) & (s[1] >= tolerance), step, start)[2]


def split_step(psi, potential, steps):
    k = 2 * np.pi * np.fft.fftfreq(psi.size)

    def step(psi):
        return jnp.fft.ifft(np.exp(-0.05j * k**2) * jnp.fft.fft(psi * jnp.exp(-0.1j * potential)))

    return abs(repeat(steps, step, psi)) ** 2


def kalman(observations, f, h):
    def step(state, z):
        x, p = state
        x, p = f @ x, f @ p @ f.T + 0.01 * jnp.eye(4)
        gain = jnp.linalg.solve(h @ p @ h.T + jnp.eye(2), h @ p).T
        x, p = x + gain @ (z - h @ x), p - gain @ h @ p
        return (x, p), x

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)[1]


def gravity(position, velocity, mass, dt, steps):
    def accelerations(position):
        separation = position[None, :, :] - position[:, None, :]
        inverse_cube = (jnp.sum(separation**2, axis=-1) + 0.1**2) ** -1.5
        return jnp.einsum("ijk,ij,j->ik", separation, inverse_cube, mass)

    def step(state, _):
        position, velocity, a = state
        velocity += 0.5 * dt * a
        position += dt * velocity
        a = accelerations(position)
        velocity += 0.5 * dt * a
        return (position, velocity, a), 0.5 * jnp.sum(mass[:, None] * velocity**2)

    start = position, velocity, accelerations(position)
    (position, velocity, _), energy = lax.scan(step, start, length=steps)
    return energy, position, velocity


def mandelbrot(x, y, limit):
    c = x[None, :] + 1j * y[:, None]

    def step(state):
        z, escape = state
        inside = jnp.abs(z) <= 2
        return jnp.where(inside, z**2 + c, z), escape + inside

    return repeat(limit, step, (jnp.zeros_like(c), jnp.zeros(c.shape, int)))[1]


def game_of_life(board, generations):
    def step(b):
        neighbours = around(b) + b[:-2, :-2] + b[:-2, 2:] + b[2:, :-2] + b[2:, 2:]
        lives = (neighbours == 3) | ((b[1:-1, 1:-1] == 1) & (neighbours == 2))
        return b.at[1:-1, 1:-1].set(lives.astype(b.dtype))

    board = repeat(generations, step, board)
    return board.sum(), board


def nearest_codes(queries, codes):
    distance = count_bits(queries[:, None, :] ^ codes[None, :, :]).sum(axis=2)
    return distance.argmin(axis=1), distance.min(axis=1)


def sigma_clip(x):
    def step(state):
        mask, _ = state
        kept = mask & (abs(x - x.mean(where=mask)) < 3 * x.std(where=mask))
        return kept, (kept != mask).any()

    mask, _ = lax.while_loop(lambda state: state[1], step, (jnp.ones(len(x), bool), True))
    ends = x.min(where=mask, initial=jnp.inf), x.max(where=mask, initial=-jnp.inf)
    return x, mask, jnp.histogram(x, 32, ends, weights=mask.astype(float))[0]


def finish_sigma_clip(results):
    x, mask, counts = map(np.asarray, results)
    return x[mask], counts


def k_means(points, k, steps):
    def step(state):
        centres, _ = state
        labels = jnp.argmin(jnp.linalg.norm(points[:, None] - centres, axis=2), axis=1)
        counts = jnp.bincount(labels, length=k)[:, None]
        means = jax.ops.segment_sum(points, labels, k) / counts
        return jnp.where(counts > 0, means, centres), labels

    return repeat(steps, step, (points[:k], jnp.zeros(len(points), int)))


def train_network(x, labels, w1, w2, rate, epochs):
    n = len(x)

    def step(weights, _):
        w1, w2 = weights
        hidden = jnp.tanh(x @ w1)
        p = jax.nn.softmax(hidden @ w2)
        loss = -jnp.log(p[jnp.arange(n), labels]).mean()
        p = p.at[jnp.arange(n), labels].add(-1)
        back = (p @ w2.T) * (1 - hidden**2)
        return (w1 - rate / n * x.T @ back, w2 - rate / n * hidden.T @ p), loss

    weights, losses = lax.scan(step, (w1, w2), length=epochs)
    return losses, *weights


def binned_profile(x, y, energy, edges):
    ring = jnp.digitize(jnp.hypot(x, y), edges)
    bins = len(edges) + 1
    count = jnp.bincount(ring, length=bins)
    mean = jnp.bincount(ring, energy, length=bins) / jnp.maximum(count, 1)
    variance = jnp.bincount(ring, (energy - mean[ring]) ** 2, length=bins) / jnp.maximum(count, 1)
    return count, mean, jnp.sqrt(variance)
