"""Bodies, oscillators, spins and escape-time fractals."""

import numpy as np

from .table import ARRAYS, SCALARS, SLICES, inputs


def accelerations(position, mass, softening):
    separation = position[np.newaxis, :, :] - position[:, np.newaxis, :]
    inverse_cube = (np.sum(separation**2, axis=-1) + softening**2) ** -1.5
    return np.einsum("ijk,ij,j->ik", separation, inverse_cube, mass)


def gravity(position, velocity, mass, dt, steps):
    """Leapfrog for all pairs of bodies. Returns the kinetic energy at each step."""
    energy = np.empty(steps)
    a = accelerations(position, mass, 0.1)
    for step in range(steps):
        velocity += 0.5 * dt * a
        position += dt * velocity
        a = accelerations(position, mass, 0.1)
        velocity += 0.5 * dt * a
        energy[step] = 0.5 * np.sum(mass[:, None] * velocity**2)
    return energy


@inputs(gravity, ARRAYS, small=(19, 22), large=(250, 30), writes="position velocity")
def _(random, n, steps):
    return *random.normal(size=(2, n, 3)), random.random(n) / n, 0.01, steps


def lennard_jones(position, box, cutoff):
    """Forces and energy in a periodic box, with each pair visited once."""
    force = np.zeros_like(position)
    energy = 0.0
    for i in range(len(position) - 1):
        d = position[i] - position[i + 1 :]
        d -= box * np.round(d / box)
        r2 = (d * d).sum(axis=1)
        inverse6 = np.where(r2 < cutoff**2, 1 / r2**3, 0.0)
        pair = (24 * inverse6 * (2 * inverse6 - 1) / r2)[:, None] * d
        force[i] += pair.sum(axis=0)
        force[i + 1 :] -= pair
        energy += 4 * np.sum(inverse6 * (inverse6 - 1))
    return force, energy


@inputs(lennard_jones, SLICES, small=(3, 1.6), large=(11, 2.5))
def _(random, side, cutoff):
    lattice = 1.2 * np.indices((side,) * 3).reshape(3, -1).T.copy()
    return lattice + random.uniform(-0.1, 0.1, lattice.shape), 1.2 * side, cutoff


def deposit_charge(x, y, charge, grid):
    """Cloud in cell: each particle is shared among four points of a periodic grid."""
    ny, nx = grid.shape
    for p in range(len(x)):
        i, j = int(y[p]), int(x[p])
        fy, fx = y[p] - i, x[p] - j
        grid[i, j] += charge[p] * (1 - fy) * (1 - fx)
        grid[i, (j + 1) % nx] += charge[p] * (1 - fy) * fx
        grid[(i + 1) % ny, j] += charge[p] * fy * (1 - fx)
        grid[(i + 1) % ny, (j + 1) % nx] += charge[p] * fy * fx


@inputs(deposit_charge, SCALARS, small=(400, 12), large=(40_000, 128), writes="grid")
def _(random, particles, n):
    return *random.uniform(0, n, (2, particles)), random.normal(size=particles), np.zeros((n, n))


def pendulum_slope(t, angle, speed):
    return speed, -0.5 * speed - np.sin(angle) + 0.6 * np.cos(0.7 * t)


def driven_pendulum(start, dt, steps):
    """Classical Runge-Kutta, with too weak a drive for chaos."""
    track = np.zeros((steps, 2))
    x, v = start
    for n in range(steps):
        t = n * dt
        k1x, k1v = pendulum_slope(t, x, v)
        k2x, k2v = pendulum_slope(t + dt / 2, x + dt / 2 * k1x, v + dt / 2 * k1v)
        k3x, k3v = pendulum_slope(t + dt / 2, x + dt / 2 * k2x, v + dt / 2 * k2v)
        k4x, k4v = pendulum_slope(t + dt, x + dt * k3x, v + dt * k3v)
        x += dt / 6 * (k1x + 2 * k2x + 2 * k3x + k4x)
        v += dt / 6 * (k1v + 2 * k2v + 2 * k3v + k4v)
        track[n] = x, v
    return track


@inputs(driven_pendulum, SCALARS, small=(300,), large=(20_000,))
def _(random, steps):
    return np.array([0.2, 0.0]), 0.02, steps


def ising(spins, beta, chances):
    """Metropolis sweeps, with the random numbers given. Returns each sweep's magnetisation."""
    n = spins.shape[0]
    magnetisation = []
    for chance in chances:
        for i in range(n):
            for j in range(n):
                around = (
                    spins[i - 1, j]
                    + spins[(i + 1) % n, j]
                    + spins[i, j - 1]
                    + spins[i, (j + 1) % n]
                )
                cost = 2 * spins[i, j] * around
                if cost <= 0 or chance[i, j] < np.exp(-beta * cost):
                    spins[i, j] *= -1
        magnetisation.append(spins.mean())
    return np.array(magnetisation)


@inputs(ising, SCALARS, small=(22, 3), large=(48, 24), writes="spins")
def _(random, n, sweeps):
    return random.choice([-1, 1], (n, n)), 0.4, random.random((sweeps, n, n))


def mandelbrot(x, y, limit):
    """Escape times, with a mask of the points that are still in."""
    c = x[None, :] + 1j * y[:, None]
    z = np.zeros_like(c)
    escape = np.zeros(c.shape, dtype=int)
    for _ in range(limit):
        inside = np.abs(z) <= 2
        z[inside] = z[inside] ** 2 + c[inside]
        escape += inside
    return escape


@inputs(mandelbrot, ARRAYS, small=(30, 25), large=(400, 50))
def _(random, n, limit):
    return np.linspace(-2.03, 0.61, n), np.linspace(-1.17, 1.21, n - 7), limit


def escape_time(x, y, cx, cy, limit):
    for n in range(limit):
        if x * x + y * y > 4:
            return n
        x, y = x * x - y * y + cx, 2 * x * y + cy
    return limit


def julia(xs, ys, cx, cy, limit):
    """Escape times, a pixel at a time."""
    image = np.zeros((len(ys), len(xs)), dtype=np.int32)
    for row, y in enumerate(ys):
        for column, x in enumerate(xs):
            image[row, column] = escape_time(x, y, cx, cy, limit)
    return image


@inputs(julia, SCALARS, small=(24, 30), large=(110, 80))
def _(random, n, limit):
    return np.linspace(-1.5, 1.5, n), np.linspace(-1, 1, n - 3), -0.8, 0.156, limit
