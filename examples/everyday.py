"""Five pieces of everyday NumPy work. Running this file compiles each and compares the results."""

import numpy as np


def heat_step(u, alpha, dt, dx):
    """One explicit step of the heat equation on a plate whose edges are held fixed."""
    laplacian = (
        u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    ) / dx**2
    new = u.copy()
    new[1:-1, 1:-1] += alpha * dt * laplacian
    return new


def pairwise_distances(a, b):
    """The distance from each point of `a` to each point of `b`."""
    return np.sqrt(((a[:, None, :] - b[None, :, :]) ** 2).sum(axis=-1))


def normal_cdf(x):
    """Formula 26.2.17 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.2316419 * np.abs(x))
    series = t * (
        0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    )
    tail = np.exp(-0.5 * x**2) / np.sqrt(2 * np.pi) * series
    return np.where(x > 0, 1 - tail, tail)


def black_scholes(spot, strike, years, rate, volatility):
    """The prices of European calls and puts."""
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    d2 = d1 - spread
    discounted = strike * np.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d2)
    return call, call - spot + discounted


def nbody_step(position, velocity, mass, dt, softening):
    """Move bodies that attract one another forward by one step."""
    offset = position[None, :, :] - position[:, None, :]
    squared = (offset**2).sum(axis=-1) + softening**2
    pull = mass * squared**-1.5
    velocity = velocity + dt * (offset * pull[:, :, None]).sum(axis=1)
    return position + dt * velocity, velocity


def standardise(table):
    """Give each column a mean of 0 and a standard deviation of 1."""
    return (table - table.mean(axis=0)) / table.std(axis=0)


def arguments(function, scale=1.0):
    """Made-up data. `scale` multiplies the sizes."""
    random = np.random.default_rng(0)

    def uniform(low, high, count, *rest):
        return random.uniform(low, high, (int(count * scale), *rest))

    makers = {
        heat_step: lambda: (uniform(0, 100, 1000, int(1000 * scale)), 0.1, 2e-6, 1e-3),
        pairwise_distances: lambda: (uniform(-1, 1, 2000, 3), uniform(-1, 1, 1000, 3)),
        black_scholes: lambda: (
            uniform(5, 30, 10**6),
            uniform(1, 100, 10**6),
            uniform(0.25, 10, 10**6),
            0.02,
            0.3,
        ),
        nbody_step: lambda: (
            uniform(-1, 1, 1000, 3),
            uniform(-1, 1, 1000, 3),
            uniform(1, 2, 1000),
            0.01,
            0.1,
        ),
        standardise: lambda: (uniform(0, 1, 100_000, 20) * np.arange(1, 21),),
    }
    return makers[function]()


EXAMPLES = [heat_step, pairwise_distances, black_scholes, nbody_step, standardise]

if __name__ == "__main__":
    import treadle

    for example in EXAMPLES:
        given = arguments(example)
        difference = np.subtract(treadle.jit(example)(*given), example(*given))
        print(f"{example.__name__}: differs from NumPy by at most {np.abs(difference).max():.1e}")
