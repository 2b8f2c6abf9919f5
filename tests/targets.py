"""A backend with a pipeline, and the comparison with NumPy that most tests make on one."""

import attrs
import numpy as np

import treadle


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def widen(value):
    return value.astype(np.float64) if getattr(value, "dtype", None) == np.float32 else value


def listed(result):
    return result if isinstance(result, tuple) else (result,)


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@attrs.frozen
class Target:
    backend: str
    pipeline: str | None = None
    runs: bool = True

    def __str__(self):
        return "+".join(filter(None, (self.backend, self.pipeline)))

    def options(self, **pipeline):
        extended = {"extends": self.pipeline or "default", **pipeline}
        return {"backend": self.backend, "pipeline": extended if pipeline else self.pipeline}

    def jit(self, function, **options):
        return treadle.jit(function, **self.options(), **options)

    def check(self, function, *arguments, exact=False, compiled=None, tolerance=2e-5):
        """Compare with NumPy: bit for bit if `exact`, and else with its result in float64.

        On a target that cannot run, check that every kernel builds.
        """
        compiled = compiled or self.jit(function)
        if not self.runs:
            kernels = compiled.lower(*arguments).kernels
            assert all(kernel.binary.startswith(b"\x7fELF") for kernel in kernels)
            return
        with np.errstate(all="ignore"):
            narrow = listed(function(*arguments))
            wide = narrow if exact else listed(function(*map(widen, arguments)))
        for got, typed, expected in zip(listed(compiled(*arguments)), narrow, wide, strict=True):
            assert (got.dtype, got.shape) == (typed.dtype, typed.shape)
            if exact or got.dtype.kind != "f":
                np.testing.assert_array_equal(got, expected)
                zero = got == 0
                np.testing.assert_array_equal(np.signbit(got)[zero], np.signbit(expected)[zero])
            else:
                np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def layer_norm(x, w, b):
    d = x - x.mean(-1, keepdims=True)
    return d / np.sqrt((d * d).mean(-1, keepdims=True) + 1e-5) * w + b


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))
