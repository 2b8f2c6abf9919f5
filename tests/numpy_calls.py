"""Calls of each NumPy function that has a converter, on the arrays of `ARRAYS`."""

# ruff: noqa: E501
import re
import warnings

import numpy as np

import treadle

_random = np.random.default_rng(0)
ARRAYS = {
    "x": _random.normal(size=(4, 5)),
    "f": _random.normal(size=(4, 5)).astype(np.float32),
    "h": _random.normal(size=(4, 5)).astype(np.float16),
    "t": _random.normal(size=(2, 3, 4)),
    "v": _random.normal(size=5),
    "long": _random.integers(0, 30, (2, 70)) / np.where(np.arange(70) % 9, 1, np.nan),
    "i": _random.integers(-9, 9, (4, 5)).astype(np.int8),
    "u": np.array([0, 3, 2**63, 2**64 - 1, 7], np.uint64),
    "k": np.array([3, 0, 1, 1, 2]),
    "b": _random.normal(size=(4, 5)) > 0,
    "n": np.array([[1, np.nan, 3, -2, 0.5], [np.nan] * 5, [4, 2, 2, np.nan, -1], [0, 1, 2, 3, 9]]),
    "s": np.array([0.0, -0.0, 1, -1, 0.5, -2.5, 8, 1000, 1e300, 5e-324, np.inf, -np.inf, np.nan]),
    "e": np.zeros((0, 3), np.float32),
    "z": np.array(2.5),
}

CALLS = """
np.add(i, 1, dtype=np.float32), np.multiply(x, 2, dtype="f4"), np.add(x, i, dtype=int, casting="unsafe")
i < 300, i == -200, u > -1, u == k, k < u, u >= 2**63, i < 2**63
i ** abs(i), 2**k, k**3, u**u, x**-1, f**2.0, np.float_power(i, 2), k ** np.array([0, 1, 2, 3, 70])
np.subtract.outer(v, i), np.maximum.outer(z, v), np.multiply.outer(f, 2.0), np.less.outer(v, e)
np.where(x, i, 2.5), np.select([x > 1, b], [f, 2], -1), np.select([b], [i])
np.choose(k, [v, 1, f, 2.5]), np.choose(i, [1, 2], mode="wrap"), np.choose(i, (x, v), mode="clip")
np.clip(i, -300, 4), np.clip(n, 0, v), np.clip(f, None, 0.5), np.clip(x, 1, -1)
np.round(x, 2), np.round(f, 1), np.around(x * 99, -1), np.round(i, -1), np.round(i), np.round(s)
np.fix(s), np.isposinf(s), np.isneginf(s), np.isposinf(i), np.sinc(x), np.sinc(k), np.copy(z)
np.isclose(s, s[:, None]), np.isclose(n, 1.1, atol=0.2), np.isclose(n, n, equal_nan=True)
np.allclose(x, x + 1e-9), np.allclose(i, 1), np.array_equal(x, v), np.array_equal(n, n, True)
np.isin(i, k), np.isin(k, [1, 3], invert=True), np.isin(x, e), np.astype(x, np.int16)
np.nan_to_num(s), np.nan_to_num(h / 0), np.nan_to_num(s, nan=2, posinf=3, neginf=z), np.nan_to_num(i)
np.real(x), np.imag(i), f.imag, x + np.iscomplexobj(x), f.astype(np.result_type(i, "f2", 2.0)), np.ldexp(h, i)
np.angle(x), np.angle(i, deg=True), np.isreal(x), np.iscomplex(f), x + np.isrealobj(x)
np.linalg.outer(v, k), np.linalg.cross(t, t[::-1], axis=1), np.linalg.trace(t, offset=1)
np.polyval(v, f), np.polyval([1, -2, 3], i), np.polyval(v, 2.0), np.polyval([], x)
np.sum(x, where=b), np.sum(i, 0, np.int16, initial=3), np.prod(f, -1, where=v > 0), np.sum(z, 0)
np.max(x, 1, where=b, initial=-1), np.amin(e, 0, initial=2), np.min(i, initial=-3), np.amax(b, 0)
np.any(x > 1, 0, where=b), np.all(e), np.all(i, (0, 1), keepdims=True), np.sum(e, 0), np.sum(x, ())
np.nansum(n, 1), np.nanprod(n), np.nansum(i), np.nancumsum(n, 0), np.nancumprod(n, axis=1)
np.nanmax(n, 1), np.nanmin(n), np.nanmin(n, 1, initial=0), np.nanmax(i, 0), np.nanmax(s[-2:])
np.nanargmax(n, 0), np.nanargmin(n), np.argmax(n, 1, keepdims=True), np.argmin(b), np.argmax(z, 0)
np.cumsum(b), np.cumprod(x, -1), np.cumsum(z), np.cumsum(e, 0), np.cumsum(i, 0, np.float32)
np.cumulative_sum(x, axis=1, include_initial=True), np.cumulative_prod(v, include_initial=True)
np.mean(i, 0), np.mean(f, 1, where=b), np.mean(h, where=b), np.mean(e, 0), np.mean(b, dtype="f4")
np.var(x, 0, ddof=0.5), np.std(f, 1, where=b), np.var(i, correction=1), np.var(v, ddof=9)
np.std(x, 1, mean=x[:, :1]), np.var(f, mean=z), np.std(t, (0, -1), keepdims=True, ddof=1)
np.nanmean(n, 1), np.nanmean(i), np.nanvar(n, 1, ddof=4), np.nanstd(n, 0, keepdims=True, where=b)
np.average(i), np.average(x, 1, v), np.average(i, weights=abs(i)), *np.average(f, 0, returned=True)
*np.average(t, (2, 0), t[:, 0].T ** 2, True, keepdims=True), np.ptp(n, 1), np.ptp(i)
np.count_nonzero(n, 0), np.count_nonzero(b, 1, keepdims=True), np.count_nonzero(e, 0)
np.cov(x), np.cov(f, rowvar=False, bias=True), np.cov(v, k), np.cov(v, ddof=2), np.cov(x, v)
np.corrcoef(x), np.corrcoef(v, k), np.corrcoef(v), np.corrcoef(f, rowvar=False, dtype="f4")
np.sort(n), np.sort(i, 0), np.sort(b, None), np.sort(e, 0), np.argsort(n, 0, "stable"), np.argsort(z)
np.sort(long), np.argsort(long.T, 0, stable=True), np.sort(long > 9)
np.median(x), np.median(i, 1), np.median(n, 1), np.median(f, 0, keepdims=True), np.median(e, 0)
np.nanmedian(n, 1), np.median(t, (0, 2)), np.median(z), np.nanmedian(long)
np.quantile(f, 0.3), np.percentile(i, [0, 25, 100], 1), np.quantile(n, [0.5], 1, keepdims=True)
np.nanquantile(n, [0.1, 0.9], 1), np.nanpercentile(f, 60, 0), np.percentile(f, [60])
np.matmul(i, v, dtype="f8"), b @ b.T, np.linalg.matmul(t, x), e.T @ e
np.dot(f, 2.0), np.dot(v, v), np.dot(x.T, t.mT), np.dot(t, f), np.dot(b, b.T), np.dot(z, i)
np.inner(x, f), np.inner(z, v), np.vdot(x, i), np.outer(x, k), np.outer(b, b), np.kron(x, k)
np.tensordot(x, f), np.tensordot(t, x, 1), np.tensordot(v, t, 0), np.tensordot(t, t, ([0, -1], [0, 2]))
np.linalg.tensordot(x, x, axes=(0, 0)), np.vecdot(x, v), np.linalg.vecdot(x, f, axis=0)
np.matvec(x, v), np.vecmat(t, x), np.kron(t, i), np.kron(z, z)
np.einsum("ij,kj->ik", x, f), np.einsum("ii", x[:, :4]), np.einsum("...j,j", i, k, optimize=True)
np.einsum("ij,ij->i", b, b), np.einsum(x, [0, 1], v, [1], [0]), np.einsum(x, [1, 0]), np.einsum("ij->", i)
np.cross(x[:, :3], v[:3]), np.cross(t, t[::-1], axis=1), np.cross(i[:3], v[:3], axisa=0, axisc=0)
np.trace(i), np.trace(t, 1, -1, 1), np.trace(x, -9), np.trace(b, dtype="f4")
np.linalg.matrix_power(x[:, :4], 5), np.linalg.matrix_power(i[:, :4], 0)
np.linalg.norm(t), np.linalg.norm(i, axis=1), np.linalg.norm(f, 3, 0, True), np.linalg.norm(e, axis=0)
[np.linalg.norm(v, p) for p in (0, 1, -1, 0.5, np.inf, -np.inf)]
[np.linalg.norm(t, p, (2, 0)) for p in ("fro", 1, -1, np.inf, -np.inf)]
np.linalg.vector_norm(t, axis=(0, 1), ord=1), np.linalg.matrix_norm(t, keepdims=True)
[g(v, k[:m], mode) for g in (np.convolve, np.correlate) for m in (2, 3) for mode in MODES]
[g(k[:m], v, mode) for g in (np.convolve, np.correlate) for m in (2, 3) for mode in MODES]
np.convolve(v, [1, np.inf]), np.convolve(b[0], b[1]), np.convolve(v, 2), np.correlate(v, v)
np.diff(x), np.diff(i, 2, 0), np.diff(b), np.diff(v, 9), np.diff(f, prepend=0, append=x[:, :2])
*np.gradient(x), np.gradient(k, 0.5), *np.gradient(f, 2, v.cumsum()), np.gradient(v[:2])
np.gradient(x, axis=-1, edge_order=2), np.gradient(x, v, axis=1, edge_order=2)
np.trapezoid(x), np.trapezoid(i, v), np.trapezoid(f, dx=0.5, axis=0), np.trapezoid(x, f, axis=0)
np.interp(s, [-1, 0, 1, 8, 9], v), np.interp(i, np.sort(v), k, -7, z), np.interp(s, [1], [2])
np.interp(x, [-1, 0, 1, 2], [np.inf, np.inf, 1, 2]), np.interp(0.3, np.sort(v), v)
np.reshape(t, (4, -1), "F"), np.ravel(x, "F"), np.ravel(e), np.expand_dims(z, (0, -1))
np.squeeze(x[:1]), np.transpose(t, (1, -1, 0)), np.swapaxes(t, 0, -1), np.broadcast_to(v, (2, 5))
np.flip(t), np.flip(x, -1), np.flipud(v), np.fliplr(t), np.flip(z), np.flip(e, 0)
[np.rot90(t, turns, (2, 0)) for turns in (-1, 0, 1, 2)]
np.moveaxis(t, 0, -1), np.moveaxis(t, (0, 1), (2, 0)), np.matrix_transpose(t)
np.linalg.matrix_transpose(x), np.diagonal(x, 2), np.diagonal(t, -1, 2, 0), np.diagonal(x, 7)
np.lib.stride_tricks.sliding_window_view(x, (2, 3)), sliding_window_view(t, (2, 2), (-1, 2))
np.take(x, k), np.take(x, -k, 1), np.take(v, i, mode="wrap"), np.take(x, i, 0, mode="clip")
np.take_along_axis(x, k[None], 0), np.take_along_axis(x[:1], i % 5, 1), np.take_along_axis(x, k, None)
np.delete(x, 1, 0), np.delete(x, [0, -1]), np.delete(t, slice(1, None, 2), -1), np.size(t, 1) * v
np.concatenate([x, i], -1), np.concatenate((f, v), None), np.concatenate(t), np.append(x, 1)
np.concatenate([f, x], dtype="f4"), np.stack([f, i], -1), np.stack([z, 1]), np.append(e, e, 1)
np.hstack([v, 1, k]), np.hstack([x, b]), np.vstack([v, x]), np.dstack([v, k]), np.dstack([x, f])
np.column_stack([v, x.T]), np.atleast_1d(z), *np.atleast_2d(v, t), *np.atleast_3d(z, v, x, t)
*np.split(x, 2), *np.split(x, [1, -1, 9], 1), *np.array_split(v, 3), *np.array_split(e, 2)
*np.hsplit(v, [2]), *np.vsplit(x, 2), *np.dsplit(t, 2), *np.unstack(t, axis=1)
np.tile(v, 2), np.tile(x, (2, 1, 2)), np.tile(t, 2), np.tile(z, 3), np.tile(e, 2), np.tile(v, 0)
np.repeat(x, 2), np.repeat(x, 3, 0), np.repeat(x, [1, 0, 2, 1], 0), np.repeat(z, 2), np.repeat(v, 0)
np.roll(x, 3), np.roll(x, -7, 1), np.roll(t, (1, -1), (0, 2)), np.roll(v, 0), np.roll(e, 1, 0)
np.roll(v, 5), np.roll(x, (1, 1), 0), np.roll(x, 1, (0, 1)), np.roll(v, -5), np.roll(z, 1)
[np.pad(x, ((1, 2), (0, 3)), mode) for mode in ("constant", "edge", "reflect", "symmetric", "wrap")]
[np.pad(v[:m], (7, 12), mode) for m in (1, 3) for mode in ("edge", "reflect", "symmetric", "wrap")]
np.pad(i, 1, constant_values=7), np.pad(x, [[1], [2]], constant_values=((1, 2), (z, 4))), np.pad(e, 1)
*np.broadcast_arrays(x, v, z), *np.meshgrid(v, k[:3], x), *np.meshgrid(v, k, sparse=True, indexing="ij")
np.tril(n), np.triu(t, 1), np.tril(b, -2), np.triu(v), np.diag(v), np.diag(k, -2), np.diag(v, 1), np.diag(x, 1)
x[x > 0], x[b[:, 0]], t[:, t[0] > 0], t[t[..., 0] > 0], x[b[:, 0], 1], t[1, :, t[0, 0] > 0], x[z > 0], x[v[:4] > 9]
x[k[:4] > 1, k[:2]], x[k[:4] == 1, k == 1], np.exp(x[b])[::-1], x[b][1], v[k[k > 0]], x[b] - x[b].mean(), z[z > 0]
x[b].max(), np.min(i[b]), n[n != 1].min(), np.nanmax(n[b]), x[b].std(ddof=1), np.prod(x[b]), b[x > 0].max(), x[b].size
t[:, t[0] > 0].mean(1), t[t[..., 0] > 0].var(0, keepdims=True), t[t[..., 0] > 0].sum(1), x[x > 9].sum(), (2 ** i[i > 0]).sum()
*np.nonzero(t > 0), *np.where(b), *k.nonzero(), np.flatnonzero(n), np.argwhere(b), np.argwhere(z), np.argwhere(e)
np.compress(k, v), np.compress(k[:3], x, 0), x.compress(v > 0, 1), np.extract(b, i), np.trim_zeros(k - 3, "f"), np.trim_zeros((k - 3) * (k - 2)), np.trim_zeros(k * 0)
np.unique(i), np.unique(n), np.unique(long, equal_nan=False), *np.unique(i // 4, True, True, True), *np.unique(i // 9, True, True, True, 1), np.unique(b)
*np.unique_all(k), *np.unique_counts(n), *np.unique_inverse(i), np.sort(np.unique_values(i)), np.unique(e)
np.union1d(i, k), *np.intersect1d(i, k, return_indices=True), np.intersect1d(n, k), np.setdiff1d(i, k), np.setxor1d(k, i), np.isin(n, long), np.isin(long, k[k > 9])
np.bincount(k), np.bincount(k, v, 7), np.bincount(b[0]), np.bincount(k[:0], minlength=2), np.repeat(v, k), np.repeat(x, k, 1), np.repeat(v, k[0]), np.repeat(v, k[:1])
*np.histogram(x), *np.histogram(f, 7), *np.histogram(i, 3, (-4, 5)), *np.histogram(n, 4, (0, z), weights=f), *np.histogram(z), *np.histogram(e, 2)
*np.histogram(n, [0, 1, 1, 9], density=True), *np.histogram(x, np.sort(v), weights=i), *np.histogram(f, 5, (-1, 1.1), True), *np.histogram(x[x > 9], 2), np.histogram_bin_edges(h, 3)
*np.histogram2d(v, k, 3), *np.histogram2d(v, k, (2, [0, 1, 3]), weights=v, density=True), np.histogramdd(f[:, :3], 2, [(-1, 1), None, (0, 2)])[0]
np.searchsorted(np.sort(s), s), np.searchsorted(s, n, "right", np.argsort(s)), np.searchsorted(np.sort(i, None), 2.5), np.searchsorted(v[:0], k), np.searchsorted(np.sort(np.tile(long, 2), None), i)
np.digitize(n, [0, 1, 2]), np.digitize(i, np.sort(k)[::-1], True), np.digitize(i, np.sort(k)[::-1]), np.lexsort((v, k)), np.lexsort(i // 5), np.quantile(x, k / 3, 1)
np.partition(long, 9), np.partition(x, k[1:], None), np.argpartition(x, -2, 0), x.argpartition(k[0])
np.delete(v, k[0]), np.delete(x, k, 1), np.delete(v, v > 0), np.delete(x[b], slice(1, None, 2)), np.resize(x, (3, 9)), np.resize(e, 2)
np.insert(v, 1, 2), np.insert(x, k[0], v, 0), np.insert(x, 1, v[:4], 1), np.insert(x, [1], x[:, :2], 1), np.insert(i, k, v), np.insert(v, [-1, 5], 0), np.insert(v, 2, k), np.insert(v, slice(1, 3), z)
*np.unravel_index(k, (2, 2)), *np.unravel_index(x.argmax(), x.shape, "F"), np.ravel_multi_index((k, i), (4, 3), ("raise", "wrap")), np.ravel_multi_index(i[:2], (4, 3), "clip", "F")
x[np.ix_(k, [0, 2])], x[np.ix_(b[:, 0], v > 0)], *np.diag_indices_from(x[:, :4]), *np.triu_indices_from(x, 1), *np.tril_indices_from(x, k[2])
np.indices((k[0], 2)), *np.indices((2, k[0]), float, True), np.fromfunction(lambda p, q: p - 2 * q, (k[0], 2)), np.tri(k[0], 4, k[2]), *np.triu_indices(k[0], 1), *np.diag_indices(k[0])
np.arange(k[0]), np.arange(z), np.arange(k[2], 9, k[0]), np.arange(z, -1, -0.3), np.arange(k[0], -2, -2, "f4"), np.linspace(0, z, k[0]), np.linspace(v, 1, k[2]), np.logspace(0, z, 4), np.eye(3, k=k[2])
np.mgrid[0:z:3j, 1 : k[0]], *np.ogrid[: k[0], 1:5:2], np.mgrid[-1:z:0.5], np.ndarray((k[0], 2), "f4").shape, np.ndarray(shape=3).dtype == x.dtype, np.zeros(k[0], device="cpu")
np.zeros_like(f, shape=(2, k[0])), np.ones_like(i, order="F"), np.full_like(x, 2, int, shape=3), np.empty_like(x, shape=2, order="C").shape, x.view("i8"), (i + 0).view("u1"), b.view("i1"), x[0, 0].view("u8")
np.packbits(b), np.packbits(i, 0, "little"), np.unpackbits(i.view("u1"), 1), np.unpackbits(k.astype("u1"), count=-3, bitorder="little"), np.unpackbits(i.astype("u1"), 0, 35)
np.gcd(u, u[::-1]), np.lcm(k, 12), np.gcd(k[0] * 14, 35), np.bitwise_count(u), np.bitwise_count(-k), *np.frexp(h), *np.frexp(f * 1e-40), np.add.reduceat(x, k), np.maximum.reduceat(v, k[:0])
np.block([[x, i], [v, k]]), np.block([z, v]), np.block([[t], [t]]), np.diagflat(x[:2, :2], 1), np.rollaxis(t, 2), np.rollaxis(t, 0, 3), np.vander(v), np.vander(k, 3, True)
np.piecewise(x, [x < 0, x > 1], [-1, np.sqrt, lambda y: y * y]), np.piecewise(k, k > 1, [2.5]), np.piecewise(z, z > 0, [np.exp]), np.ediff1d(x), np.ediff1d(k, 7, k), np.unwrap(x * 9), np.unwrap(i, axis=0, period=5.0)
np.apply_along_axis(np.ptp, 0, x), np.apply_along_axis(np.outer, 1, t, v[:2]), np.apply_along_axis(lambda r, c: r[r > c].size, 0, long, c=9), np.apply_along_axis(np.sort, 0, v)
np.diag(v, k[0]), np.diag(v, k[2] - 3), np.diagonal(x, k[2] - 3), np.trace(x, k[4]), np.linalg.diagonal(t, offset=1), np.copy(x, "F"), np.linspace(v, 1, 3, axis=1), np.interp(x * 9, v, k, period=2.5)
np.dot(x, v, np.zeros(4)), np.sum(x, 0, None, None, True), x.std(1, None, None, 1), np.clip(x, 0, 1, x * 0), *[np.quantile(n, [0.3, 0.6], 1, method=m) for m in ("lower", "higher", "nearest", "midpoint")]
np.sort_complex(x), np.sort_complex(i), np.interp(s, [-1, 0, 1, 8, 9], v * (1 + 2j), 1j), np.geomspace(z, 9, k[0]), np.geomspace(-z, -abs(v), 4, False, "f4", 1), np.geomspace(z, 7, k[2])
np.hanning(k[0] + 3), np.hamming(k[0]), np.blackman(k[0] + 2), np.bartlett(k[0] + 1), np.hanning(k[1]), np.hamming(k[2])
np.polyder(v), np.polyder(k, 2), np.polyint(f[0], 2), np.polyfit(v, k, 2), np.polyfit(k, x.T, 1, w=abs(v))
""".strip().splitlines()
NAMES = {
    "np": np,
    "sliding_window_view": np.lib.stride_tricks.sliding_window_view,
    "MODES": ("full", "same", "valid"),
}
TOLERANCES = {"float16": 2e-3, "float32": 2e-6, "float64": 1e-13}


def function_of(text):
    used = [name for name in ARRAYS if re.search(rf"(?<![\w.\"]){name}\b(?![\"=])", text)]
    return eval(f"lambda {', '.join(used)}: ({text})", dict(NAMES)), [ARRAYS[n] for n in used]


def check(function, *arguments, backend="reference", **options):
    with warnings.catch_warnings(action="ignore"):
        expected = function(*arguments)
    results = treadle.jit(function, backend=backend, **options)(*arguments)
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        got, wanted, note = np.asarray(got), np.asarray(wanted), f"result {number}"
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), note
        if tolerance := TOLERANCES.get(wanted.dtype.name):
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=note)
        else:
            np.testing.assert_array_equal(got, wanted, note)
