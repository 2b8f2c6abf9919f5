"""Print the worst error found in each elementary function, in ulp, as a table for the docs.

The oracle is the C library in a wider type. A wrong NaN, infinity or sign of zero counts as an
infinite error. The exit status says whether any error is over `LIMIT`.
"""

import argparse
import ctypes
import ctypes.util
import sys

import numpy as np

import treadle
from treadle import ops
from treadle.ir import Op

LIMIT = 4
UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh"
    " atanh erf erfc sqrt cbrt"
).split()
BINARY = ["atan2", "hypot", "pow"]
WIDER = {np.float32: np.float64, np.float64: np.longdouble}


class LongDouble(ctypes.c_longdouble):
    """ctypes would round its own type to a Python float."""


def exact(name, *operands):
    if hasattr(np, name):
        return getattr(np, name)(*operands)
    function = getattr(ctypes.CDLL(ctypes.util.find_library("m")), f"{name}l")
    function.argtypes, function.restype = [ctypes.c_longdouble], LongDouble
    results = b"".join(bytes(function(x)) for x in operands[0].astype(float).tolist())
    return np.frombuffer(results, np.longdouble).astype(operands[0].dtype)


def samples(dtype, count, random):
    """Half spread over every exponent, half over those where the functions bend, and hard cases."""
    info = np.finfo(dtype)
    every = np.resize(np.arange(info.minexp - info.nmant, info.maxexp), count // 4)
    exponents = np.concatenate([every, np.resize(np.arange(-12, 11), count // 4)])
    spread = np.ldexp(random.uniform(1, 2, exponents.size), exponents)
    ends = np.array([info.smallest_subnormal, info.tiny, info.max], float)
    turns = np.concatenate([np.arange(400), random.integers(0, 2**22, 2000)])
    hard = [
        *(ends, np.log(ends), np.log2(ends), np.log(ends) + np.log(2), np.sqrt(ends)),
        turns * (np.pi / 4),
        [6381956970095103 * 2.0**797, 16367173 * 2.0**72],  # very near multiples of pi / 2
        np.arange(1, 200) * (np.log(2) / 2),  # where the reduction of exp changes
        np.arange(1, 100) / 8,
        np.sqrt(2.0) ** np.arange(-40, 40),
    ]
    bits = np.abs(np.concatenate(hard)).astype(dtype).view(f"i{info.bits // 8}")
    near = np.maximum(bits[:, None] + np.arange(-2, 3, dtype=bits.dtype), 0).view(dtype).ravel()
    near_one = 1 + np.outer([-1, 1], 2.0 ** -random.uniform(1, info.nmant, 2000)).ravel()
    sizes = np.concatenate([spread, near[np.isfinite(near)], near_one], dtype=dtype)
    return np.concatenate([sizes, -sizes])


def operands(dtype, count):
    """For each function. Half the exponents of `pow` are chosen to keep the result in range."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    special = np.array([0.0, -0.0, 1, -1, 0.5, 2, -3, np.inf, -np.inf, np.nan], dtype)
    x = samples(dtype, count, random)
    coin = random.random(x.size) < 0.5
    y = np.where(coin, random.permutation(x), x * random.uniform(-4, 4, x.size))
    z = np.where(coin, y, random.uniform(-info.maxexp, info.maxexp, x.size) / np.log2(abs(x)))
    x = np.concatenate([x, special.repeat(special.size)])
    y, z = (np.concatenate([a, np.tile(special, special.size)], dtype=dtype) for a in (y, z))
    return x, y, z


def arguments_of(name, x, y, z):
    return (x,) if name in UNARY else (x, z if name == "pow" else y)


def errors(got, truth):
    """An infinity counts as the next number past the largest, where the truth rounds near it."""
    info, nearest = np.finfo(got.dtype), truth.astype(got.dtype)
    same = (got == nearest) | (np.isnan(got) & np.isnan(truth))
    beyond = np.ldexp(truth.dtype.type(1), info.maxexp)
    a, b = (np.clip(v.astype(truth.dtype), -beyond, beyond) for v in (got, truth))
    exponent = np.clip(
        np.where(b == 0, info.minexp, np.frexp(b)[1] - 1), info.minexp, info.maxexp - 1
    )
    error = np.ldexp(abs(a - b), info.nmant - exponent).astype(float)
    error[same & ~np.isfinite(got)] = 0
    error[np.isnan(error) | (np.isinf(truth) & ~same)] = np.inf
    error[(truth == 0) & (np.signbit(got) != np.signbit(truth))] = np.inf
    return error


@np.errstate(all="ignore")
def measure(dtype, backends, count):
    """By function and backend, the worst error and the arguments that are over the limit."""
    arrays, names = operands(dtype, count), UNARY + BINARY
    every = treadle.op(
        lambda *xs: [ops.elementwise(Op[n.upper()], *arguments_of(n, *xs)) for n in names]
    )
    results = {backend: treadle.jit(every, backend=backend)(*arrays) for backend in backends}
    worst = {}
    for k, name in enumerate(names):
        given = arguments_of(name, *arrays)
        truth = exact(name, *(a.astype(WIDER[dtype]) for a in given))
        for backend in backends:
            error = errors(results[backend][k], truth)
            worst[name, backend] = error.max(), np.stack(given, 1)[error > LIMIT].tolist()
    return arrays[0].size, worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["cpu", "opencl", "cuda-emu"])
    parser.add_argument("--count", type=int, default=200_000, help="samples, beside the hard cases")
    options = parser.parse_args()
    if np.finfo(np.longdouble).nmant < 63:
        sys.exit("long double is too narrow here to judge float64")
    found = {dtype: measure(dtype, options.backends, options.count) for dtype in WIDER}
    columns = [(dtype, backend) for dtype in WIDER for backend in options.backends]
    print(f"| Function | {' | '.join(f'{d.__name__} `{b}`' for d, b in columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    for name in UNARY + BINARY:
        print(f"| `{name}` | {' | '.join(f'{found[d][1][name, b][0]:.2f}' for d, b in columns)} |")
    print(f"\n{found[np.float32][0]:,} arguments for each function and type")
    over = [
        f"{dtype.__name__} {name} on {backend} is over {LIMIT} ulp at {len(at)}: {at[:12]}"
        for dtype, (_, worst) in found.items()
        for (name, backend), (_, at) in worst.items()
        if at
    ]
    sys.exit("\n".join(over) or 0)


if __name__ == "__main__":
    main()
