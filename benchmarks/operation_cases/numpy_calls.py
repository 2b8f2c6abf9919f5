"""Calls of each function in docs/numpy-functions.md. calls.py explains the notation.

A function that gives a view costs NumPy nothing, so its call here copies the view.
"""

# ruff: noqa: E501
from operation_cases.calls import Calls

FLOATS = "float32 float64 float16"
WIDE_FLOATS = "float32 float64"
INTEGERS = "int8 uint8 int16 int32 int64"
NUMBERS = "float32 float64 int8 int32 int64"
REALS = "float32 float64 float16 bool uint8 int32 int64"
COMPLEX = "complex64 complex128"
SHAPES = "long wide tall tiny"
MATRICES = "square wide tall tiny"
PLAIN = "long tiny"  # for calls that treat an array as one run of elements

# The functions that compute nothing on the elements of an array.
UNTIMED = "result_type iscomplexobj isrealobj ndim shape size diag_indices_from"

TABLE = [
    Calls("elementwise", FLOATS, PLAIN, """
        np.{}(x) for arcsinh arctan cbrt ceil cos cosh deg2rad degrees exp exp2 expm1 fabs floor frexp isfinite isinf isnan
        np.{}(x) for modf rad2deg radians reciprocal rint signbit sin sinh tan tanh trunc fix isneginf isposinf sinc
        np.{}(u) for arccos arcsin arctanh
        np.{}(p) for arccosh log log10 log1p log2 sqrt
        np.{}(x, y) for arctan2 copysign divide heaviside hypot logaddexp logaddexp2 nextafter
        np.{}(x, p) for divmod floor_divide fmod remainder
        np.{}(p, u) for float_power power
        np.ldexp(x, indices(8, cols))
        np.nan_to_num(h)
        p ** 2.4
        x % 0.7
    """),
    Calls("elementwise", WIDE_FLOATS, PLAIN, """
        special.{}(x) for erf erfc expit log_expit ndtr
        special.{}(x, p) for xlog1py xlogy
        special.logit(u)
        np.{}(x, 2) for round around
        np.isclose(x, y)
        np.allclose(x, x)
        np.piecewise(x, [x < -1, x > 1], [-1, lambda v: v * v, 0])
        np.polyval(normal(8), x)
    """),
    Calls("elementwise", WIDE_FLOATS, "long", """
        special.{}(x) for erfcx log_ndtr i0 i0e i1 i1e j0 j1
        special.{}(u) for erfinv erfcinv ndtri
        special.{}(p) for gammaln psi k0 k0e k1 k1e y0 y1
    """),
    Calls("elementwise", NUMBERS, PLAIN, """
        np.{}(x) for absolute conjugate negative positive sign square
        np.subtract(x, y)
        np.clip(x, -1, 1)
        np.select([x < 0, y < 0], [x, y], 1)
        np.choose(indices(3, cols), [x, y, z])
        x ** 3
    """),
    Calls("elementwise", REALS, PLAIN, """
        np.{}(x, y) for add multiply maximum minimum fmax fmin equal not_equal greater greater_equal less less_equal
        np.{}(x, y) for logical_and logical_or logical_xor
        np.logical_not(x)
        np.array_equal(x, x)
        np.where(m, x, y)
        np.astype(x, np.{}) for float16 float32 float64 int8 int64 bool_
    """),
    Calls("elementwise", INTEGERS, SHAPES, """
        np.{}(x, 7) for floor_divide remainder
        x // positive()
        x // p
    """),
    Calls("elementwise", INTEGERS, PLAIN, """
        np.{}(x, y) for bitwise_and bitwise_or bitwise_xor gcd lcm
        np.{}(x) for bitwise_count invert
        np.{}(x, 3) for left_shift right_shift divmod fmod
        x >> (p & 7)
        x ** (p & 3)
        x % p
        x / p
    """),
    Calls("elementwise", COMPLEX, PLAIN, """
        np.{}(x) for absolute angle conjugate exp log sqrt iscomplex isreal
        np.{}(x, y) for add multiply divide
        np.{}(x).copy() for real imag
    """),
    Calls("elementwise", "uint8", SHAPES, """
        np.packbits(m, axis)
        np.unpackbits(x, axis)
    """),
    Calls("elementwise", NUMBERS, MATRICES, """
        x - normal(cols)
        x * normal(rows, 1)
        np.add.outer(normal(rows), normal(cols))
        x + normal(cols, rows).T
    """),
    Calls("reductions", REALS, SHAPES, """
        np.{}(x, axis) for sum max min argmax argmin any all count_nonzero mean
    """),
    Calls("reductions", "bool float32 int8", SHAPES, """
        np.{}(x > 100, axis) for argmax any
    """),
    Calls("reductions", NUMBERS, SHAPES, """
        np.{}(x, axis) for prod std var ptp
        np.sum(x, axis, where=m)
        np.average(x, axis, p)
    """),
    Calls("reductions", NUMBERS, PLAIN, """
        np.{}(x, axis) for amax amin
        np.{}.reduce(x, axis) for add multiply maximum minimum fmax fmin logical_and logical_or logical_xor
    """),
    Calls("reductions", INTEGERS, PLAIN, "np.{}.reduce(x, axis) for bitwise_and bitwise_or bitwise_xor"),
    Calls("reductions", WIDE_FLOATS, SHAPES, """
        np.{}(h, axis) for nansum nanmax nanargmax nanmean nanstd
        np.linalg.norm(x, axis=axis)
        e = np.exp(x - x.max(axis, keepdims=True)); e / e.sum(axis, keepdims=True)
        (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True)
    """),
    Calls("reductions", WIDE_FLOATS, "wide tall", """
        np.{}(h, axis) for nanprod nanmin nanargmin nanvar
        np.logaddexp.reduce(x, axis)
        np.linalg.vector_norm(x, axis=axis, ord=1)
        np.linalg.matrix_norm(x)
        np.trapezoid(x, axis=axis)
    """),
    Calls("reductions", WIDE_FLOATS, "", """
        normal(100, 100, n // 10**4).{} for sum(1) max((0,2)) argmin(1)
        ((normal(1000 * times, 1, 3) - normal(1000, 3)) ** 2).sum(-1).argmin({}) for 0 1
        ((normal(100 * times, 1, 64) - normal(200, 64)) ** 2).sum(-1).min(1)
        np.exp(-abs(normal(1000 * times, 1) - normal(1000))).sum(1)
        (normal(1000 * times, 16) @ normal(16, 1000)).argmax(1)
    """),
    Calls("scans", NUMBERS, SHAPES, """
        np.cumsum(x, axis)
        np.maximum.accumulate(x, axis)
        np.add.reduceat(x, np.arange(0, length, 50), axis)
    """),
    Calls("scans", WIDE_FLOATS, PLAIN, """
        np.{}(np.sign(x), axis=axis) for cumprod cumulative_prod nancumprod
        np.{}(x, axis=axis) for cumulative_sum nancumsum
        np.{}.accumulate(x, axis) for add fmax fmin logaddexp minimum
        np.{}.reduceat(x, np.arange(0, length, 50), axis) for fmax fmin logaddexp maximum minimum multiply
    """),
    Calls("scans", INTEGERS, PLAIN, """
        np.{}.accumulate(x, axis) for bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor multiply
        np.{}.reduceat(x, np.arange(0, length, 50), axis) for bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor
    """),
    Calls("order", NUMBERS, SHAPES, """
        np.{}(x, axis) for sort median
        np.argsort(x, axis, "stable")
        np.quantile(x, [0.1, 0.9], axis)
        np.partition(x, length // 2, axis)
    """),
    Calls("order", "float32 float64 int32 int64", SHAPES, """
        np.argsort(d, axis)
        np.argpartition(d, 2, axis)
    """),
    Calls("order", NUMBERS, PLAIN, """
        np.percentile(x, 95, axis)
        np.{}(x) for unique unique_counts unique_inverse unique_all
        np.sort(np.unique_values(x))
        np.{}(x, y) for union1d intersect1d setdiff1d setxor1d
        np.lexsort((x, y), axis)
        np.isin(x, normal({})) for 10 10**4
        np.histogram(x, 100)
        np.histogram_bin_edges(x, 100)
    """),
    Calls("order", WIDE_FLOATS, "long wide", """
        np.nanmedian(h, -1)
        np.nanquantile(h, 0.3, -1)
        np.nanpercentile(h, 30, -1)
        np.sort_complex(x)
        np.searchsorted(ascending({}), x) for 16 10**5
        np.digitize(x, ascending(100))
        np.interp(x, ascending(1000), normal(1000))
        np.histogram(x, ascending(100))
    """),
    Calls("order", REALS, PLAIN, """
        np.{}(x) for nonzero flatnonzero argwhere
        x[{}] for m x>2
        np.extract(m, x)
        np.compress(mask(length), x, axis)
    """),
    Calls("order", WIDE_FLOATS, "", """
        np.histogram2d(normal(n), normal(n), 32)
        np.histogramdd(normal(n // 3, 3), 8)[0]
        np.bincount(indices({}, n)) for 10 10**5
        np.bincount(indices(1000, n), normal(n))
        np.isin(indices(10**6, n), indices(10**6, 10**4))
        np.unique(indices(4, n // 30, 3), axis=0)
        np.trim_zeros(normal(n)).copy()
        np.median(sliding_window_view(normal(100 * times, 1000), {}), (-2, -1)) for (3,3) (7,7)
    """),
    Calls("joins", REALS, SHAPES, """
        np.concatenate([x, y], axis)
        np.concatenate(np.array_split(x, min(100, length), axis)[::-1], axis)
        np.stack([x, y, z], {}) for 0 -1
        np.roll(x, 2, axis)
        np.flip(x, axis).copy()
        np.repeat(x, 2, axis)
        np.tile(x, 2)
        np.pad(x, 2, "{}") for constant reflect
    """),
    Calls("joins", REALS, "wide tiny", """
        np.{}([x, y]) for hstack vstack dstack column_stack
        np.block([[x, y], [y, x]])
        np.append(x, y, axis)
        np.delete(x, 1, axis)
        np.insert(x, 1, 0, axis)
        np.pad(x, 2, "{}") for edge symmetric wrap
        np.repeat(x, indices(3, length), axis)
        np.resize(x, n + 5)
        np.fft.{}(x) for fftshift ifftshift
        np.{}(x) for copy zeros_like ones_like tril triu
        np.full_like(x, 3)
        np.{}(x).copy() for fliplr flipud rot90 matrix_transpose linalg.matrix_transpose
        np.ravel(x, "F")
        np.reshape(x, -1).copy()
        x[::2, ::2].copy()
    """),
    Calls("joins", REALS, MATRICES, """
        np.transpose(x).copy()
        x += y
        x[1:-1, 1:-1] = 1
    """),
    Calls("joins", NUMBERS, "long", """
        x += 1
        x[m] = 0
        np.{}(x).copy() for atleast_1d atleast_2d atleast_3d squeeze
        np.expand_dims(x, 1).copy()
        np.broadcast_to(x, (2, n)).copy()
    """),
    Calls("joins", "float32 float64 uint8", "", """
        np.{}(normal(n // 3072, 32, 32, 3), 3, 1).copy() for moveaxis rollaxis swapaxes
        np.transpose(normal(n // 65536, 64, 32, 32), (0, 2, 3, 1)).copy()
        [part.copy() for part in np.split(normal(n // 4, 4), 4, 1)]
        [part.copy() for part in np.unstack(normal(n // 3, 3), axis=1)]
        (*map(np.copy, np.{}(normal(100, 100, n // 10**4), 2)),) for hsplit vsplit dsplit
        (*map(np.copy, np.broadcast_arrays(normal(side, 1), normal(side))),)
        np.meshgrid(normal(side), normal(side))
        np.{}(normal(side)) for diag diagflat
        np.diagonal(normal(n // 16, 4, 4), 0, 1, 2).copy()
        np.linalg.diagonal(normal(n // 16, 4, 4)).copy()
        np.vander(normal(n // 8), 8)
    """),
    Calls("indexing", REALS, SHAPES, """
        np.take(x, indices(length, length), axis)
    """),
    Calls("indexing", NUMBERS, MATRICES, """
        np.take_along_axis(x, indices(length, rows, cols), axis)
        x[indices(rows, n // 4), indices(cols, n // 4)]
        x[np.ix_(indices(rows, rows), indices(cols, cols))]
        x[indices(rows, rows // 2)] = 1
        np.add.at(x, indices(rows, rows), y)
    """),
    Calls("indexing", "float32", "", """
        np.unravel_index(indices(n, n), (1000, n // 1000))
        np.ravel_multi_index((indices(100, n), indices(100, n)), (100, 100))
        np.{}(normal(side, side)) for tril_indices_from triu_indices_from
    """),
    Calls("products", "float32 float64 complex64 int32", MATRICES, """
        np.matvec(x, normal(cols))
        np.vecmat(normal(rows), x)
        x @ normal(cols, 3)
        np.vecdot(x, y, axis=axis)
        np.outer(normal(rows), normal(cols))
    """),
    Calls("products", WIDE_FLOATS, MATRICES, """
        np.einsum("ij,ij->{}", x, y) for i j
        np.einsum("ij,jk,k", x, normal(cols, 8), normal(8), optimize=True)
    """),
    Calls("products", "float32 float64 complex128 int64", "", """
        np.{}(normal(n), normal(n)) for dot vdot inner linalg.vecdot
        normal(n // 3, 3).T @ normal(n // 3, 3)
        np.matmul(normal(n // {}**2, {}, {}), normal(n // {}**2, {}, {})) for 3 8 32
        np.kron(normal(side // 10, side // 10), normal(10, 10))
        np.{}(normal(n // 3, 3), normal(n // 3, 3)) for cross linalg.cross
        np.trace(normal(n // 16, 4, 4), 0, 1, 2)
        np.linalg.trace(normal(n // 64, 8, 8))
        np.linalg.outer(normal(side), normal(side))
    """),
    Calls("products", WIDE_FLOATS, "", """
        a = normal(n // 256, 256); a.T @ a
        a = normal(64, n // 64); a @ a.T
        np.linalg.matmul(normal(500 * times, 500), normal(500, 500))
        normal({}, 1000) @ normal(1000, n // 1000) for 2 16
        normal(n // 1000, 2) @ normal(2, 1000)
        np.{}(normal(n // 1000, 20, 50), normal(20, 50, 30)) for tensordot linalg.tensordot
        np.einsum("ijk,jlk->ilk", normal(100 * times, 100, 16), normal(100, 100, 16))
        np.einsum("bi,ij,bj->b", normal(n // 100, 32), normal(32, 32), normal(n // 100, 32), optimize=True)
        np.{}(normal(n // 50, 50), rowvar=False) for cov corrcoef
        np.linalg.matrix_power(unit(n // 256, 16, 16), 5)
        np.linalg.multi_dot([normal(n // 1000, 100), normal(100, 1000), normal(1000, 10)])
    """),
    Calls("linalg", WIDE_FLOATS, "", """
        np.linalg.{}(definite(side // 4, side // 4)) for cholesky inv slogdet eigvalsh svdvals
        np.linalg.{}(definite(n // 100, 3, 3)) for cholesky det inv eigvalsh
        np.linalg.{}(definite(side // 10, side // 10)) for cond matrix_rank pinv
        np.linalg.solve(definite(side // 4, side // 4), normal(side // 4))
        np.linalg.solve(definite(n // 100, 4, 4), normal(n // 100, 4, 1))
        np.sort(np.linalg.eigvals(definite(side // 10, side // 10)).real)
        np.sort(np.linalg.eig(definite(side // 10, side // 10))[0].real)
        abs(np.linalg.eigh(definite(side // 8, side // 8))[1])
        abs(np.linalg.qr(normal(n // 1000, 50))[1])
        np.linalg.svd(normal(n // 1000, 50), full_matrices=False)[1]
        np.linalg.lstsq(normal(n // 100, 10), normal(n // 100))[0]
        np.linalg.tensorinv(definite(side // 8, side // 8), 1)
        np.linalg.tensorsolve(definite(side // 8, side // 8), normal(side // 8))
        np.polyfit(normal(n // 10), normal(n // 10), 3)
        np.{}(normal(n // 10)) for polyder polyint
    """),
    Calls("fourier", WIDE_FLOATS, SHAPES, "np.fft.{}(x, axis=axis) for fft rfft"),
    Calls("fourier", WIDE_FLOATS, "", """
        np.fft.{}(normal(n // 1024, 1024)) for ifft irfft hfft ihfft
        np.fft.{}(normal(n // 65536, 256, 256)) for fft2 ifft2 rfft2 irfft2
        np.fft.{}(normal(100, 100, n // 10**4)) for fftn ifftn rfftn irfftn
        np.fft.{}(n) * normal(1) for fftfreq rfftfreq
    """),
    Calls("windows", "float32 float64 int32", "", """
        np.convolve(normal(n), normal({})) for 3 31
        np.convolve(normal(n // 10), normal(1000), "same")
        np.correlate(normal(10**4 + n // 100), normal(10**4))
        sliding_window_view(normal(n), 20).{}(-1) for sum max
        sliding_window_view(normal(side, side), (5, 5)).mean((-2, -1))
        np.ediff1d(normal(n))
    """),
    Calls("windows", WIDE_FLOATS, SHAPES, """
        np.{}(x, axis=axis) for diff gradient
        np.unwrap(x * 2, axis=axis)
    """),
]  # fmt: skip
