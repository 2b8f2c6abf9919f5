"""Complex arrays and numbers in `jit`, against NumPy and Python."""

import ast
import cmath
import re
import warnings

import numpy as np
import pytest
from numpy_calls import ARRAYS, CALLS, NAMES

import treadle
from treadle import UnsupportedError
from treadle.plugins.numpy import SECTIONS
from treadle.testing import MiscompileError, verify

TOLERANCES = {4: 4e-6, 8: 1e-12}


def with_imaginary_part(array, seed=1):
    result = array.astype(np.result_type(array.dtype, np.complex64))
    result.imag = np.random.default_rng(seed).normal(size=array.shape)
    return result


COMPLEX = {
    **ARRAYS,
    **{name: with_imaginary_part(ARRAYS[name]) for name in ("x", "f", "t", "v", "n", "e", "z")},
}
Z, SINGLE, REAL = COMPLEX["x"], COMPLEX["f"], ARRAYS["f"]


def assert_same(got, wanted):
    if isinstance(wanted, tuple | list):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
        return
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind == "c":  # beside an infinity, the other part depends on the formula
        got, wanted = (np.where(np.isinf(z), np.inf, z) for z in (got, wanted))
    if wanted.dtype.kind in "fc" and (tolerance := TOLERANCES.get(wanted.real.itemsize)):
        np.testing.assert_allclose(got, wanted, tolerance, tolerance)
    else:
        np.testing.assert_array_equal(got, wanted)


def check(function, *arguments, backend="reference"):
    """Results, their classes, and what is written to the arguments."""
    ours, theirs = (
        [x.copy() if isinstance(x, np.ndarray) else x for x in arguments] for _ in range(2)
    )
    got, wanted = treadle.jit(function, backend=backend)(*ours), function(*theirs)
    assert_same((got, ours), (wanted, theirs))
    if isinstance(wanted, tuple):
        assert [*map(type, got)] == [*map(type, wanted)]


def agrees_or_is_refused(function, arguments):
    with warnings.catch_warnings(action="ignore"):
        try:
            wanted = function(*arguments)
        except (TypeError, ValueError, IndexError):
            return  # NumPy has no answer to differ from
        try:
            got = treadle.jit(function, backend="reference")(*arguments)
        except UnsupportedError as error:
            assert "complex" in str(error)  # noqa: PT017
        else:
            assert_same(got, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("line", CALLS, ids=lambda line: line[:40])
def test_every_function_agrees_on_complex_arrays_or_refuses_them(line):
    calls = ast.parse(f"({line})", mode="eval").body
    for call in calls.elts if isinstance(calls, ast.Tuple) else [calls]:
        text = ast.unparse(call)
        used = sorted(
            {node.id for node in ast.walk(call) if isinstance(node, ast.Name)} & {*ARRAYS}
        )
        if any(COMPLEX[name].dtype.kind == "c" for name in used):
            function = eval(f"lambda {', '.join(used)}: ({text},)", dict(NAMES))
            try:
                agrees_or_is_refused(function, [COMPLEX[name] for name in used])
            except Exception as error:
                error.add_note(text)
                raise


def test_every_ufunc_agrees():
    ufuncs = [getattr(np, name) for name in SECTIONS["Ufuncs"] if "." not in name]
    ufuncs = tuple(u for u in ufuncs if any(re.match("D+->", types) for types in u.types))
    with np.errstate(all="ignore"):
        z = np.append(Z[0], [0, 1, 2j, np.nan])
        check(lambda a, b: [u(*(a, b)[: u.nin]) for u in ufuncs], z[z != 1], z[:, None])


def test_they_are_ordered_by_real_parts_first_and_nan_as_in_numpy():
    parts = np.random.default_rng(0).choice([0, 1, -1, -np.inf], (6, 8, 2))
    parts[0, 2, 1] = parts[0, 5, 0] = parts[1, 3, 0] = parts[1, 6, 1] = np.nan

    def function(z):
        extremes = z.argmax(1), z.argmin(0), z[2:].argmax(), z.max(1).imag, z[2:].min()
        return np.argsort(z, stable=True), np.sort(z, 0).real, *extremes

    check(function, parts.view(complex)[..., 0])


def test_python_numbers_adapt_to_arrays():
    def function(x, z, k, c):
        waves = np.exp(1j * k * x), np.exp(-2j * np.pi * x / len(x)), np.exp(c * x)
        host = c * k, c.conjugate(), abs(c), c.imag, complex(k, 2), cmath.exp(c), c == k, 2**c
        return *waves, *host, z * c, z + 1j, np.arange(5) * 1j, np.where(x > 0, z, c), z**-3

    for k, c in [(0.5, 1 - 2j), (-3.0, 0.25j)]:
        check(function, REAL, SINGLE, k, c)


def test_a_complex_argument_needs_no_program_of_its_own(compiles):
    scaled = treadle.jit(lambda x, c: x * c, backend="reference")
    for c in (1j, 2 + 1j, -3j, 2.0):
        assert_same(scaled(REAL, c), REAL * c)
    assert compiles() == 2


def test_scalars_from_arrays_behave_as_pythons():
    def function(x, w, n):
        z = 0j
        for k in range(3):
            z = z * z + complex(x[k], x[k + 1])
        parts = z.real, z.imag, z.conjugate(), abs(z) > 2, z == 1, z**2, 1 / z, z ** int(n)
        library = cmath.sqrt(z), cmath.log(z, 3), *cmath.polar(z), cmath.rect(x[0], x[1])
        mixed = 1j * x[0], z * x[0], x[0] * 1j, z + w[0], np.complex64(z), complex(w[0], z)
        return z, *parts, *library, *mixed, cmath.isnan(z), w[1].item(), w[1].real, complex(w[2])

    check(function, ARRAYS["v"], Z[0], np.int64(-5))


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda z: complex(z[0]) < 1, TypeError, "not supported between"),
        (lambda z: float(complex(z[0])), TypeError, "not 'complex'"),
        (lambda z: 1 / complex(z[0] * 0), ZeroDivisionError, "division"),
        (lambda z: cmath.log(z[0] * 0), ValueError, "math domain|not defined"),
        (lambda z: np.interp(z, [0, 1], [1, 2]), UnsupportedError, "complex"),
    ],
)
def test_what_python_refuses_is_refused(function, error, text):
    with pytest.raises(error, match=text):
        treadle.jit(function, backend="reference")(Z[0])


def test_a_cast_to_a_real_dtype_warns_as_numpy_does():
    def function(z, x):
        x[0] = z[1]
        return z.astype(np.float32), float(z[0, 0])

    with pytest.warns(np.exceptions.ComplexWarning):
        treadle.jit(function, backend="reference")(Z, REAL.copy())
    with warnings.catch_warnings(action="ignore"):
        check(function, Z, REAL)


def test_parts_are_views_that_can_be_written():
    def function(z, x):
        real, flat = z.real, z.imag.ravel()
        z[0] *= 1j
        z.imag[1:3, ::2] = 7
        z[:, 1].real += x[:, 0]
        np.imag(z.T)[[0, 4], [3, 3]] = -1
        flat[0] = 5  # NumPy made a copy
        fresh = np.zeros(x.shape, np.complex64)
        fresh.real, fresh.imag = x, 2
        np.add.at(fresh, ([0, 0], [1, 1]), 1j)
        return real.copy(), flat, fresh

    check(function, Z, REAL)


@pytest.mark.slow
def test_a_compiled_step_writes_to_a_strided_argument():
    phases = np.exp(1j * np.arange(70.0)).astype(np.complex64)

    def function(psi, mixer, step):
        psi[3] = 1j
        mixed = mixer @ (psi * phases * np.exp(-1j * step * abs(psi) ** 2))
        return mixed / np.linalg.norm(mixed), np.vdot(psi, mixed)

    noise = np.random.default_rng(2).normal(size=(71, 140)).astype(np.float32) / 9
    psi, mixer = with_imaginary_part(noise[0])[::2], with_imaginary_part(noise[1:, :70]) / 8
    wanted = function(changed := psi.copy(), mixer, 0.1)
    got = treadle.jit(function, backend="cpu")(psi, mixer, 0.1)
    assert_same((got, psi), (wanted, changed))


@pytest.mark.slow
def test_verify_takes_complex_programs():
    def function(z, x):
        z[0] *= 1j
        return np.exp(1j * x) * z, z.sum()

    verify(function, [Z.copy(), ARRAYS["x"]])
    with pytest.raises(MiscompileError, match="the tracing is at fault"):
        verify(lambda z: z * 1j, [Z], expect=[(Z * 1j).conj()])


def escape_times(xs, ys, c):
    counts = np.zeros((len(ys), len(xs)), np.int64)
    for i, y in enumerate(ys):
        for j in range(len(xs)):
            z = complex(xs[j], y)
            while abs(z) <= 2 and counts[i, j] < 8:
                z = z * z + c
                counts[i, j] += 1
    return counts


def recurrence(z):
    imag, total = z.imag, 0
    for i in range(1, len(z)):
        z.real[i] = z.real[i - 1] * 0.5 + imag[i]
        if imag[i] > 0:
            imag[i] = -z[i - 1].real
        total += z[i] * cmath.exp(-0.1j * i)
    return (total,)


@pytest.mark.slow
def test_loops_carry_complex_numbers_and_write_parts():
    check(escape_times, np.linspace(-1, 1, 5), np.linspace(0, 1, 3), -0.8 + 0.2j, backend="cpu")
    check(recurrence, with_imaginary_part(np.arange(40.0)), backend="cpu")


def scale_in_place(z, w, keep):
    z *= w
    return z[keep], (z * w)[keep]


def read_other_pairs(z, w, keep):
    z[:] = z[::-1] * w
    return (z[keep].sum() + z @ w,)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [scale_in_place, read_other_pairs])
@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("opencl", marks=pytest.mark.backend("opencl"))]
)
def test_pairs_are_read_written_and_selected_in_vectors(function, dtype, backend):
    numbers = np.arange(139)  # blocks that are all selected, not at all, in part, and a tail
    z, w = (
        (numbers % k + 1j * (numbers % (k + 2))).astype(np.result_type(dtype, 1j)) for k in (5, 9)
    )
    keep = (numbers < 32) | ((numbers >= 64) & (numbers % 3 == 0))
    wanted = function(changed := z.copy(), w, keep)
    assert_same((treadle.jit(function, backend=backend)(z, w, keep), z), (wanted, changed))


def test_a_product_in_place_is_one_kernel():
    def scale(z, w):
        z *= w

    assert len(treadle.jit(scale, backend="cpu").lower(Z.copy(), Z).kernels) == 1
