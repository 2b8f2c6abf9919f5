"""Fit the rational functions behind the special functions, and write their coefficients.

    python scripts/fit_special.py [NAME ...]

Each function is interpolated in mpmath's arithmetic, with the fewest coefficients
that bring the error of the interpolant under half of the dtype's epsilon.
"""

import functools
import runpy
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

TABLE = Path(__file__).parents[1] / "core/ops/_special/_coefficients.py"
HEADER = '''"""Rational approximations, as `scripts/fit_special.py` defines and writes them.

For each dtype there are an origin, and a numerator and a denominator in powers of the distance from
that origin, the highest first.
"""

# fmt: off
FITS: dict[str, dict[str, tuple[float, tuple[float, ...], tuple[float, ...]]]] = {
'''
INDENT = " " * 12
SAMPLES = 40  # points at which a fit is tested
CROWDING = 6  # how much closer the points lie at one end, less one
mp.mp.dps = 40


def scaled_erfc(t: Any) -> Any:
    x = 3 / t - 3
    return (x + 0.5) * mp.erfc(x) * mp.exp(x * x)


def inverse_erfc(w: Any) -> Any:
    """`erfcinv(exp(-w))`."""
    if w < 20:
        return mp.erfinv(-mp.expm1(-w))
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) + w, mp.sqrt(w))


def stirling(t: Any) -> Any:
    return mp.loggamma(1 / t) - (1 / t - 0.5) * (-mp.log(t) - 1)


@functools.cache
def digamma_root() -> Any:
    return mp.findroot(mp.digamma, 1.5)


def without_logarithm(second: Any, first: Any, order: int, factor: Any) -> Callable[[Any], Any]:
    """The smooth part of a Bessel function of the second kind, by the square of its argument."""

    def part(u: Any) -> Any:
        x = mp.sqrt(u)
        return (second(order, x) - factor * mp.log(x) * first(order, x)) * x**order

    return part


def hankel(order: int, u: Any) -> Any:
    """`sqrt(x) * (J + iY)` without its oscillation, where `u = 1 / x**2`."""
    x = 1 / mp.sqrt(u)
    return mp.sqrt(x) * mp.hankel1(order, x) * mp.expj((2 * order + 1) * mp.pi / 4 - x)


def bessel_fits(n: int) -> dict[str, tuple[Callable[[Any], Any], float, float]]:
    return {
        f"i{n} near": (lambda u: mp.besseli(n, mp.sqrt(u)) / mp.sqrt(u) ** n, 0, 64),
        f"i{n} far": (lambda t: mp.besseli(n, 1 / t) * mp.exp(-1 / t) / mp.sqrt(t), 1 / 8, 0),
        f"k{n} near": (without_logarithm(mp.besselk, mp.besseli, n, (-1) ** (n + 1)), 0, 1),
        f"k{n} far": (lambda t: mp.besselk(n, 1 / t) * mp.exp(1 / t) / mp.sqrt(t), 0, 1),
        f"j{n} near": (lambda u: mp.besselj(n, mp.sqrt(u)) / mp.sqrt(u) ** n, 0, 4),
        f"y{n} near": (without_logarithm(mp.bessely, mp.besselj, n, 2 / mp.pi), 0, 4),
        f"modulus {n}": (lambda t: abs(hankel(n, t * t)), 0, 1 / 2),
        f"phase {n}": (lambda t: mp.arg(hankel(n, t * t)) / t, 0, 1 / 2),
    }


# Each function with the ends of its interval, first that where it is harder to fit.
FUNCTIONS: dict[str, tuple[Callable[[Any], Any], float, float]] = {
    "erfcx": (scaled_erfc, 1, 0),
    "erfinv near": (lambda w: inverse_erfc(w) / -mp.expm1(-w), 0, 4),
    "erfinv far": (lambda s: inverse_erfc(s * s), 2, 27.3),
    "sinc": (lambda u: mp.sincpi(mp.sqrt(u)), 0, 0.25),
    "lgamma near": (lambda x: mp.loggamma(x) / ((x - 1) * (x - 2)), 1, 8),
    "lgamma far": (stirling, 0, 1 / 8),
    "digamma near": (lambda x: x * mp.digamma(x) / (x - digamma_root()), 0, 8),
    "digamma far": (lambda t: mp.digamma(1 / t) + mp.log(t) + 2, 0, 1 / 8),
    **bessel_fits(0),
    **bessel_fits(1),
}
# These cross zero, so their absolute error counts.
ABSOLUTE = ("k0 near", "y0 near", "y1 near")


def spread_points(low: float, high: float, count: int) -> list[Any]:
    """Chebyshev's points on a logarithmic scale. They crowd at `low`, which may be the greater."""
    shares = ((1 + mp.cospi((k + 0.5) / mp.mpf(count))) / 2 for k in range(count))
    return [low + (high - low) * ((1 + CROWDING) ** share - 1) / CROWDING for share in shares]


def interpolate(points: list[Any], values: list[Any]) -> tuple[list[Any], list[Any]]:
    """The numerator and the denominator, the highest power first. The denominator ends in 1."""
    below = (len(points) - 1) // 2
    above = len(points) - below
    rows = [
        [x**k for k in reversed(range(above))] + [-y * x**k for k in range(below, 0, -1)]
        for x, y in zip(points, values, strict=True)
    ]
    solution = list(mp.lu_solve(mp.matrix(rows), mp.matrix(values)))
    return solution[:above], [*solution[above:], mp.mpf(1)]


def fit(name: str, dtype: Any, least: int) -> tuple[float, list[Any], list[Any]]:
    """Of three origins, it takes that which rounds least when the fit is evaluated in `dtype`."""
    function, low, high = FUNCTIONS[name]
    tests = [mp.mpf(float(dtype(x))) for x in spread_points(low, high, SAMPLES)]
    exact, epsilon = [*map(function, tests)], float(np.finfo(dtype).eps)

    def error(found: Any) -> float:
        pairs = zip(found, exact, strict=True)
        return float(max(abs(a - b) / (1 if name in ABSOLUTE else abs(b)) for a, b in pairs))

    for count in range(least, 40):
        points = spread_points(low, high, count)
        values = [*map(function, points)]
        top, bottom = interpolate(points, values)
        if error(mp.polyval(top, x) / mp.polyval(bottom, x) for x in tests) < epsilon / 2:
            break
    else:
        sys.exit(f"{name} does not converge")
    candidates = []
    for origin in (low, float(np.float32((low + high) / 2)), float(np.float32(high))):
        parts = interpolate([x - origin for x in points], values)
        top, bottom = ([dtype(c) for c in part] for part in parts)
        x = np.array(tests, dtype) - dtype(origin)
        found = (np.polyval(top, x) / np.polyval(bottom, x)).tolist()
        candidates.append((error(found), origin, top, bottom))
    worst, origin, top, bottom = min(candidates)
    print(f"{name:14} {dtype.__name__}: {count:2} coefficients, {worst / epsilon:.1f} epsilons")
    return origin, top, bottom


def fit_both(name: str) -> dict[str, Any]:
    single = fit(name, np.float32, 3)
    least = 2 * sum(map(len, single[1:])) - 5  # twice the digits need twice the coefficients
    return {"float32": single, "float64": fit(name, np.float64, least)}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(FUNCTIONS):
        sys.exit(f"there is no function {min(unknown)!r}. There are {', '.join(FUNCTIONS)}")
    fits = runpy.run_path(str(TABLE))["FITS"] if names else {}
    fits |= {name: fit_both(name) for name in names or FUNCTIONS}
    lines = []
    for name in FUNCTIONS:
        lines.append(f'    "{name}": {{')
        for dtype, (origin, *parts) in fits[name].items():
            lines.append(f'        "{dtype}": ({origin},')
            for part in parts:
                text = f"({', '.join(map(str, part))}){')' if part is parts[-1] else ''},"
                lines += textwrap.wrap(text, 100, initial_indent=INDENT, subsequent_indent=INDENT)
        lines.append("    },")
    TABLE.write_text(HEADER + "\n".join([*lines, "}", "# fmt: on", ""]))


if __name__ == "__main__":
    main(sys.argv[1:])
