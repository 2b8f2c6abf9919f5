"""Stencils and flow solvers."""

import numpy as np

from .table import ARRAYS, SCALARS, SLICES, inputs


def diffuse(u, steps):
    """Many trips of whole-array work, written in place."""
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )


@inputs(diffuse, ARRAYS, small=(34, 40), large=(256, 300), writes="u")
def _(random, n, steps):
    return random.random((n, n)), steps


def wave_3d(u, u_old, speed, dt, steps):
    """Acoustic waves by leapfrog, with three buffers that take turns."""
    u_new = np.zeros_like(u)
    courant2 = (speed[1:-1, 1:-1, 1:-1] * dt) ** 2
    for _ in range(steps):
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
        u_new[1:-1, 1:-1, 1:-1] = 2 * centre - u_old[1:-1, 1:-1, 1:-1] + courant2 * laplacian
        u_old, u, u_new = u, u_new, u_old
    return u


@inputs(wave_3d, ARRAYS, small=(12, 25), large=(64, 70), writes="u u_old")
def _(random, n, steps):
    u = np.pad(random.random((n - 2,) * 3, np.float32), 1)
    return u, u.copy(), 1 + random.random((n, n, n), np.float32), 0.2, steps


def relax_stream_function(psi, omega, h, sweeps):
    for _ in range(sweeps):
        psi[1:-1, 1:-1] = 0.25 * (
            psi[2:, 1:-1]
            + psi[:-2, 1:-1]
            + psi[1:-1, 2:]
            + psi[1:-1, :-2]
            + h**2 * omega[1:-1, 1:-1]
        )


def driven_cavity(psi, omega, viscosity, dt, steps, sweeps):
    """Flow under a moving lid, in vorticity and stream function."""
    h = 1 / (psi.shape[0] - 1)
    for _ in range(steps):
        relax_stream_function(psi, omega, h, sweeps)
        omega[0, :] = -2 * psi[1, :] / h**2
        omega[-1, :] = -2 * psi[-2, :] / h**2 - 2 / h
        omega[:, 0] = -2 * psi[:, 1] / h**2
        omega[:, -1] = -2 * psi[:, -2] / h**2
        u = (psi[2:, 1:-1] - psi[:-2, 1:-1]) / (2 * h)
        v = -(psi[1:-1, 2:] - psi[1:-1, :-2]) / (2 * h)
        east, west = omega[1:-1, 2:], omega[1:-1, :-2]
        north, south = omega[2:, 1:-1], omega[:-2, 1:-1]
        advection = (u * (east - west) + v * (north - south)) / (2 * h)
        diffusion = (east + west + north + south - 4 * omega[1:-1, 1:-1]) / h**2
        omega[1:-1, 1:-1] += dt * (viscosity * diffusion - advection)


@inputs(driven_cavity, ARRAYS, small=(17, 22, 21), large=(97, 100, 30), writes="psi omega")
def _(random, n, steps, sweeps):
    return np.zeros((n, n)), np.zeros((n, n)), 0.05, 1 / n**2, steps, sweeps


def lax_friedrichs(q, flux_x, flux_y, ratio):
    mean = (np.roll(q, 1, 0) + np.roll(q, -1, 0) + np.roll(q, 1, 1) + np.roll(q, -1, 1)) / 4
    across = np.roll(flux_x, -1, 1) - np.roll(flux_x, 1, 1)
    along = np.roll(flux_y, -1, 0) - np.roll(flux_y, 1, 0)
    return mean - ratio / 2 * (across + along)


def shallow_water(h, dx, end_time):
    """A periodic basin, where the fastest wave sets each time step."""
    g = 9.81
    hu, hv = np.zeros_like(h), np.zeros_like(h)
    t = 0.0
    while t < end_time:
        u, v = hu / h, hv / h
        dt = 0.4 * dx / np.max(np.sqrt(u**2 + v**2) + np.sqrt(g * h))
        pressure = 0.5 * g * h**2
        h, hu, hv = (
            lax_friedrichs(h, hu, hv, dt / dx),
            lax_friedrichs(hu, hu * u + pressure, hu * v, dt / dx),
            lax_friedrichs(hv, hv * u, hv * v + pressure, dt / dx),
        )
        t += dt
    return h, t


@inputs(shallow_water, ARRAYS, small=(20, 0.14), large=(120, 0.12))
def _(random, n, end_time):
    y, x = np.mgrid[0:n, 0:n] / n
    return 1 + 0.3 * np.exp(-60 * ((x - 0.4) ** 2 + (y - 0.55) ** 2)), 1 / n, end_time


def implicit_sweep(u, r):
    """The Thomas algorithm down every column at once."""
    n = u.shape[0]
    c = np.zeros(n)
    d = np.empty_like(u)
    d[0] = u[0]
    for i in range(1, n - 1):
        pivot = 1 + 2 * r + r * c[i - 1]
        c[i] = -r / pivot
        d[i] = (u[i] + r * d[i - 1]) / pivot
    for i in range(n - 2, 0, -1):
        u[i] = d[i] - c[i] * u[i + 1]


def alternating_directions(u, r, steps):
    """Implicit diffusion, one axis after the other."""
    for _ in range(steps):
        implicit_sweep(u, r)
        implicit_sweep(u.T, r)


@inputs(alternating_directions, SLICES, small=(26, 8), large=(250, 40), writes="u")
def _(random, n, steps):
    return random.random((n, n)), 0.8, steps


def over_relaxation(phi, rho, omega, tolerance, max_sweeps):
    """Gauss-Seidel sweeps for Poisson's equation, until nothing moves."""
    ny, nx = phi.shape
    for sweep in range(max_sweeps):
        largest = 0.0
        for i in range(1, ny - 1):
            for j in range(1, nx - 1):
                around = phi[i - 1, j] + phi[i + 1, j] + phi[i, j - 1] + phi[i, j + 1]
                change = omega * (0.25 * (around + rho[i, j]) - phi[i, j])
                phi[i, j] += change
                largest = max(largest, abs(change))
        if largest < tolerance:
            return sweep + 1
    return max_sweeps


@inputs(over_relaxation, SCALARS, small=(6, 24, 1e-5), large=(40, 44, 1e-3), writes="phi")
def _(random, ny, nx, tolerance):
    return np.zeros((ny, nx)), random.random((ny, nx)), 2 / (1 + np.pi / ny), tolerance, 500


def burgers_spectral(u, viscosity, dt, steps):
    """Burgers' equation in Fourier space, with dealiasing and a midpoint rule."""
    n = len(u)
    k = np.fft.rfftfreq(n, 1 / n)
    keep = k < n / 3

    def tendency(u_hat):
        field = np.fft.irfft(u_hat, n)
        return -0.5j * k * keep * np.fft.rfft(field**2) - viscosity * k**2 * u_hat

    u_hat = np.fft.rfft(u)
    for _ in range(steps):
        u_hat = u_hat + dt * tendency(u_hat + 0.5 * dt * tendency(u_hat))
    return np.fft.irfft(u_hat, n)


@inputs(burgers_spectral, ARRAYS, small=(64, 30), large=(2048, 700))
def _(random, n, steps):
    x = np.linspace(0, 2 * np.pi, n, endpoint=False)
    return np.sin(x) + 0.3 * np.cos(3 * x), 4 / n, 0.3 / n, steps
