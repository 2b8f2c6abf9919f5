"""The steps that programs are made of. `generate.Draft` has a method for each name in braces."""

# ruff: noqa: E501
import numpy as np

from differential.program import Step
from treadle.plugins.numpy import SECTIONS

LEFT_OUT = dict.fromkeys(
    SECTIONS["`scipy.special`"],
    "SciPy is no dependency, so nothing here can call it or say what it gives",
) | dict.fromkeys(
    (
        f"linalg.{name}"
        for name in "cholesky cond det eig eigh eigvals eigvalsh inv lstsq matrix_rank multi_dot"
        " pinv qr slogdet solve svd svdvals tensorinv tensorsolve".split()
    ),
    "no rule bounds the error for a drawn matrix, which may be ill-conditioned",
)
LEFT_OUT |= dict.fromkeys(
    SECTIONS["Fourier transforms"],
    "their rounding is relative to a whole axis, so tests/jit/test_fourier.py compares them",
)
LEFT_OUT |= dict.fromkeys(
    "angle logaddexp.reduceat polyder polyfit polyint unwrap vander".split(),
    "no rule bounds their rounding, so other tests compare them on chosen arrays",
)
LEFT_OUT["sort_complex"] = "its result is complex, so tests/jit/test_complex.py compares it"


def each(rule, names, *templates):
    return [
        Step(rule, text.replace("$", f"np.{name}")) for name in names.split() for text in templates
    ]


def rows(rule, lines):
    return [Step(rule, line.strip()) for line in lines.strip().splitlines()]


def ufuncs(rule, names, first="{a}"):
    number = "{simple}" if rule in ("elementary", "wavy") else "{number}"
    binary = [
        f"$({first}, {{b}})",
        f"$({first}, {{like}})",
        f"$({first}, {number})",
        f"$.outer({first}, {{small}})",
    ]
    forms = []
    for name in names.split():
        ufunc = getattr(np, name)
        texts = binary if ufunc.nin == 2 else [f"$({first})"] * 2
        forms += each(rule, name, *(text + "[{end}]" * (ufunc.nout > 1) for text in texts))
    return forms


ARITHMETIC = [
    *rows("monotone", """
        {a} + {b}
        {a} + {like}
        {a} - {like}
        {b} - {a}
        {a} * {b}
        {a} * {like}
        {a} / {like}
        {a} * {number} + {like}
        {number} - {a}
        {a} / {number}
        {number} / {a}
        {a} * {argument}
        ({argument} * 0.1 + {argument}) - {a}
        -{a}
        abs({a})
        {a} < {b}
    """),
    *rows("cast", """
        {a}.astype({dtype})
        np.astype({a}, {dtype})
    """),
    *rows("extreme", "np.maximum({a}, 0)"),
    *rows("move", "np.where({mask}, {a}, {b})"),
    *each("elementary", "exp tanh", "$({a})"),
    *rows("elementary", "{a} ** {exponent}"),
]  # fmt: skip

UFUNCS = [
    *ufuncs("monotone", "add subtract multiply divide negative positive conjugate absolute fabs square sqrt sign"),
    *ufuncs("monotone", "floor ceil rint trunc less less_equal greater greater_equal isnan isinf isfinite"),
    *ufuncs("monotone", "reciprocal", "{real}"),
    *ufuncs("extreme", "maximum minimum fmax fmin"),
    *ufuncs("exact", "equal not_equal logical_and logical_or logical_xor logical_not heaviside nextafter"),
    *ufuncs("exact", "floor_divide remainder fmod divmod modf"),
    *ufuncs("exact", "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift", "{whole}"),
    *ufuncs("signs", "copysign signbit"),
    *ufuncs("elementary", "exp exp2 expm1 log log2 log10 log1p cbrt hypot sinh cosh tanh arcsin arccos arctan"),
    *ufuncs("elementary", "arcsinh arccosh arctanh deg2rad radians rad2deg degrees"),
    *ufuncs("wavy", "sin cos tan arctan2 power float_power"),
    *each("exact", "ldexp", "$({real}, {shifts})", "$.outer({real}, np.array([-150, 3, 140], np.int32))"),
    *each("formula", "logaddexp logaddexp2", "$({a}, {b})  # 12 * u * (m + 1)", "$.outer({a}, {small})  # 12 * u * (m + 1)"),
    *each("exact", "add multiply", "$({a}, {b}, dtype={wide})"),
]  # fmt: skip

POINTWISE = [
    *each("exact", "isclose", "$({a}, {b})", "$({a}, {like}, 0.5, 0.25, {flag})"),
    *each("exact", "allclose", "$({a}, {like}, 0.5, 4, {flag}) & np.True_"),
    *each("exact", "round around", "$({a}, {offset})"),
    *each("exact", "fix isposinf isneginf nan_to_num imag zeros_like ones_like", "$({a})"),
    *each("move", "copy real", "$({a})"),
    *rows("extreme", """
        np.clip({a}, {b}, {like})
        np.clip({a}, {number}, {number})
        np.clip({a}, max={b})
        np.minimum({a}, abs({argument}))
    """),
    *rows("formula", "np.sinc({a})  # 16 * h"),
    *rows("exact", """
        np.array_equal({a}, {like}, {flag}) & np.True_
        np.choose({shifts}, [{a}, {like}, {b}], mode={mode})
        np.choose({mask}, [{a}, {b}])
        np.select([{mask}, {mask}], [{a}, {b}], {number})
        np.where({a}, {b}, {number})
        np.where({a} < {argument}, {b}, -{argument})
        np.isin({a}, {small}, invert={flag})
        np.nan_to_num({a}, nan=2, posinf=3, neginf=-1)
        np.polyval({short}, {a})
        np.full_like({a}, {count}, {dtype})
        {a} + np.iscomplexobj({a}) * np.isrealobj({a})
        {a}.astype(np.result_type({a}, {b}))
        {a1} * np.shape({a1})[{axis}] + np.ndim({a1})
        {a} + np.size({a})
        {a1} + np.arange({a1}.shape[-1], dtype={dtype})
        {a2} * np.eye(*{a2}.shape[-2:], {offset}, {dtype})
        np.full({a}.shape, {count}, {dtype}) - {a}
        np.array([{a}, {like}])
    """),
]  # fmt: skip

ALONG = "$({a}, {axes}, keepdims={flag})"
VARIANCE, DEVIATION = "  # 2 * n * u * m * (r**0.5 + n * u * m)", "  # 2 * n * u * m"
COMMON_REDUCTIONS = [
    *each("total", "sum", ALONG, "$({a1}, -1, keepdims=True)", "$({a1}, 0)"),
    *each("mean", "mean", ALONG),
    *each("extreme", "max min", ALONG),
    *each("total", "cumsum", "$({a1}, {axis})"),
    *each("exact", "argmax", "$({a1}, {axis})"),
    *each("formula", "var", ALONG + VARIANCE),
]
REDUCTIONS = [
    *each("total", "sum nansum add.reduce", ALONG, "$({a}, {axes}, where={mask}, initial={count})"),
    *each("total", "cumsum nancumsum add.accumulate", "$({a1}, {axis})"),
    *each("total", "cumsum", "$({a})"),
    *each("total", "cumulative_sum", "$({a1}, axis={axis}, include_initial={flag})"),
    *each("product", "prod nanprod multiply.reduce", ALONG, "$({a}, {axes}, where={mask})"),
    *each("product", "cumprod nancumprod multiply.accumulate", "$({a1}, {axis})"),
    *each("product", "cumulative_prod", "$({a1}, axis={axis}, include_initial={flag})"),
    *each("extreme", "max amax min amin nanmax nanmin maximum.reduce minimum.reduce fmax.reduce fmin.reduce", ALONG),
    *each("extreme", "max min", "$({a}, {axes}, where={mask}, initial={count})"),
    *each("extreme", "maximum minimum fmax fmin", "$.accumulate({a1}, {axis})"),
    *each("exact", "all any", ALONG, "$({a}, {axes}, where={mask})"),
    *each("exact", "count_nonzero", "$({a1}, {axis}, keepdims={flag})"),
    *each("exact", "logical_and logical_or logical_xor", "$.reduce({a}, {axes})", "$.accumulate({a1}, {axis})"),
    *each("exact", "bitwise_and bitwise_or bitwise_xor", "$.reduce({whole}, {axes})", "$.accumulate({whole}, -1)"),
    *each("exact", "argmax argmin nanargmax nanargmin", "$({a1}, {axis}, keepdims={flag})", "$({a})"),
    *each("formula", "logaddexp.reduce logaddexp.accumulate", "$({real}, -1)  # 8 * n * u * (m + np.log(n))"),
    *each("mean", "mean nanmean average", ALONG),
    *each("mean", "mean nanmean", "$({a}, {axes}, where={mask})"),
    *each("formula", "var nanvar", ALONG + VARIANCE, "$({a}, {axes}, ddof=1, where={mask})" + VARIANCE),
    *each("formula", "std nanstd", ALONG + DEVIATION, "$({a}, {axes}, ddof=1)" + DEVIATION),
    *each("extreme", "ptp", "$({sure}, {axes})"),
    *rows("total", "{a}[{full}].sum()"),
]  # fmt: skip

QUANTILE = "  # (8 * h + 2 * n * u) * m"
STATISTICS = [
    *each("exact", "sort argsort", "$({a1}, {axis}, kind='stable')", "$({a}, None, stable=True)"),
    *each("formula", "median nanmedian", ALONG + "  # 2 * u * m"),
    *each("formula", "quantile", "$({filled}, {share}, {axis})" + QUANTILE),
    *each("formula", "percentile", "$({filled}, [0, 30, 100], {axis})" + QUANTILE),
    # In NumPy, the dtype of these depends on whether the first row is all NaN.
    *each("formula", "nanquantile nanpercentile", "$({filled}, {share}, {axis}).astype('f8')" + QUANTILE),
    *rows("formula", """
        np.average({single}, {axes}, 1 + {full}.astype('f4'))  # 2 * n * u * m
        np.cov({matrix}, rowvar={flag}, bias={flag})  # 16 * n * u * m * m
        np.corrcoef({matrix})  # 16 * n * u * (m / x.std(1).min(initial=inf)) ** 2
        np.gradient({a1}, axis={axis}, edge_order=1)  # 4 * h * m
        np.gradient({a1}, 0.5, axis={axis}, edge_order=2)  # 32 * h * m
        np.trapezoid({a1}, dx=0.5, axis={axis})  # n * m * (2 * h + n * u)
        np.interp({a}, np.arange(len({short})) - 1.5, {short})  # 8 * u * m
    """),
    *rows("exact", """
        np.diff({a1}, {count}, {axis})
        np.diff({a1}, prepend={number}, append={like})
    """),
]  # fmt: skip

# Most of these depend on the order of the elements, or give a length that the data decides.
SELECTIONS = [
    *each("exact", "flatnonzero argwhere ediff1d", "$({a1})"),
    # Which of two zeros stands for both is not specified, and to add 0 makes them alike.
    *each("exact", "unique", "$({a1} + 0)"),
    *each("exact", "unique_all unique_counts unique_inverse", "$({whole})[{end}]"),
    *each("exact", "union1d intersect1d setdiff1d setxor1d", "$({a} + 0, {small} + 0)"),
    *each("exact", "diag_indices_from tril_indices_from triu_indices_from", "{square}[$({square})]"),
    *each("exact", "logical_and logical_or logical_xor maximum minimum fmax fmin", "$.reduceat({filled}, abs({last}).ravel(), -1)"),
    *each("exact", "add multiply bitwise_and bitwise_or bitwise_xor", "$.reduceat({whole}, abs({last}).ravel(), -1)"),
    *each("exact", "gcd lcm", "$({whole}, {like})", "$.outer({whole}, np.array([0, 12, 35], np.uint8))"),
    *each("exact", "bitwise_count packbits", "$({whole})"),
    *each("exact", "isreal iscomplex", "$({a})"),
    *rows("exact", """
        {a}[{full}]
        {a1}[..., {row} > 0]
        np.nonzero({a1})[{end}]
        np.compress({row} > 0, {a1}, -1)
        np.extract({full}, {a})
        np.trim_zeros({vector})
        np.sort(np.unique_values({whole}))
        np.repeat({a1}, ({row} > 0) * 2, -1)
        np.bincount({whole}.astype('u1').ravel())
        np.searchsorted(np.sort({short}), {a})
        np.digitize({a}, [-1, 0, 2], {flag})
        np.histogram({single}, 7, (-2, 3))[{end}]
        np.histogram_bin_edges({single}, np.sort({short}))
        np.histogram2d({vector}, {same}, [-1, 0, 2])[0]
        np.histogramdd([{vector}, {same}], 2, [(0, 1), (-2, 2)])[0]
        np.lexsort(({a1}, {same}))
        np.partition({filled}, 0)[..., 0]
        np.take_along_axis({filled}, np.argpartition({filled}, 0), -1)[..., 0]
        np.insert({a1}, {offset}, {scalar}, {axis})
        np.resize({a}, ({count}, 5))
        np.block([{a}, {same}])
        np.diagflat({vector}, {offset})
        np.rollaxis({a2}, {axis})
        np.linalg.diagonal({a2}, offset={offset})
        {a2}[np.ix_({first}.ravel(), [0])]
        np.unravel_index({whole}.astype('u1'), (20, 30))[{end}]
        np.ravel_multi_index(({whole}.astype('i4'), 1), (4, 3), 'wrap')
        np.unpackbits({whole}.astype('u1'))
        np.frexp({real})[{end}]
        np.piecewise({a1}, [{full}], [{count}, lambda y: y])
    """),
]  # fmt: skip

NORM = "  # 2 * n * u * r"
PRODUCTS = [
    *each("total", "matmul linalg.matmul dot", "$({a1}, {right})"),
    *rows("total", """
        {a2} @ {right}
        {a2} @ {batched}
        {a2} @ {a2}.mT
        {a1} @ {row}
        np.inner({a1}, {right}.T)
        np.vdot({a}, {same})
        np.matvec({a2}, {row})
        np.vecmat({a1}, {right})
        np.einsum('...j,jk->k...', {a1}, {right})
        np.einsum('...ij,...ij->...j', {a2}, {same})
        np.einsum('ii->', {square})
        np.trace({a2}, {offset}, -1, 0)
        np.linalg.trace({a2}, offset={offset})
        np.linalg.matrix_power({square}, 2)
    """),
    *each("total", "tensordot linalg.tensordot", "$({a1}, {right}, axes=1)"),
    *each("total", "vecdot linalg.vecdot", "$({a1}, {same}, axis={axis})"),
    *each("total", "convolve correlate", "$({vector}, {short}, {overlap})", "$({short}, {vector}, {overlap})"),
    *each("monotone", "outer kron", "$({a}, {small})"),
    *each("monotone", "linalg.outer", "$({vector}, {short})"),
    *each("exact", "cross linalg.cross", "$({triples}, {same})"),
    *each("formula", "linalg.norm", "$({single}, {order}, -1, {flag})" + NORM, "$({single})" + NORM),
    *each("formula", "linalg.vector_norm", "$({single}, axis={axes}, ord={order})" + NORM),
    *each("formula", "linalg.matrix_norm", "$({single}, ord=1)" + NORM, "$({single})" + NORM),
]  # fmt: skip

VIEWS = rows("move", """
    {a}[{key}]
    {a1}[{key}]
    {a2}[{key}]
    {a}.T
    np.transpose({a2}, {permutation})
    np.reshape({a}, {shape})
    {a2}.reshape({shape})
    np.flip({a}, {axes})
""")  # fmt: skip

# Operands that a kernel does not load, or loads under a mask of their own.
UNLOADED = rows("exact", """
    {real} ** 0
    np.full_like({a2}, {simple})
    np.broadcast_to({scalar}, {a2}.shape)
    np.broadcast_to(np.arange({a2}.shape[-1]), {a2}.shape)
    np.pad({real} ** 0, 1)
""")  # fmt: skip

MOVES = [
    *each("move", "flipud fliplr matrix_transpose linalg.matrix_transpose", "$({a2})"),
    *each("move", "squeeze ravel atleast_1d atleast_2d atleast_3d", "$({a})"),
    *each("move", "moveaxis swapaxes", "$({a2}, {axis}, {axis})"),
    *each("move", "tril triu diagonal", "$({a2}, {offset})"),
    *each("move", "hstack vstack dstack column_stack", "$([{a}, {same}])"),
    *each("move", "concatenate stack", "$([{a1}, {same}, {a1}], {axis})"),
    *each("move", "split array_split", "$({a1}, [1, -2], {axis})[{offset}]"),
    *each("move", "hsplit vsplit dsplit", "$({a2}, [{count}])[{end}]"),
    *rows("move", """
        np.array_split({a1}, 3, {axis})[{offset}]
        np.unstack({a1}[..., :3], axis=-1)[{end}]
        np.reshape({a}, {shape}, order='F')
        np.ravel({a2}, 'F')
        np.expand_dims({a}, {offset})
        np.broadcast_to({a}, ({count}, *{a}.shape))
        np.broadcast_arrays({a}, {b})[{end}].copy()
        np.meshgrid({vector}, {short}, sparse={flag})[{end}]
        np.rot90({a2}, {offset}, (0, -1))
        np.diag({vector}, {offset})
        np.diag({matrix}, {offset})
        np.lib.stride_tricks.sliding_window_view({a1}, 1 + {count}, {axis})
        np.delete({a1}, {offset}, {axis})
        np.append({a}, {small})
        np.concatenate([{a1}[..., 1:], {same}], -1)
        np.tile({a}, ({count}, 2))
        np.repeat({a1}, {count}, {axis})
        np.roll({a1}, {offset}, {axis})
        np.roll({a}, 7)
        np.pad({a1}, {widths})
        np.pad({a1}, {widths}, {edge})
        np.take({filled}, {shifts}.ravel()[:5], {axis}, mode={mode})
        np.take({a1}, {last}, -1)
        np.take_along_axis({a1}, {along}, -1)
        {a1}[{first}]
        {a1}[..., {last}]
        {a2}[{first}[..., None], ..., {last}.ravel()]
        assigned({a1}, np.s_[{key}], {scalar})
        assigned({a1}, np.s_[..., 1:], {like}[..., :1])
    """),
    *rows("exact", "np.pad({a1}, {widths}, constant_values=({count}, 1))"),
]  # fmt: skip

WRITES = rows("write", """
    {out}[{key}] = {count}
    {out}[{key}] = {twin}[{key}]
    {out}[{key}] += {twin}[{key}]
    {out}[{key}][...] *= {scalar}
    {out}[1:] = {out}[:-1]
    {out}[..., ::-1] -= {out}
    {out}.T[...] = {twin}.T
    {out}[{full}] = {count}
    {out}[{full}] = {twin}[{full}] * 2
    {out}[{first}] = {scalar}
    {out}[{first}] = {twin}[{first}]
    np.add.at({out}, {first}, {scalar})
    np.multiply.at({out}, (..., {last}), {scalar})
    np.add({twin}, {scalar}, out={out}, where={mask})
    np.copyto({out}, {twin}, where={mask})
    np.putmask({out}, {full}, {twin})
    np.put_along_axis({out}, {along}, {scalar}, -1)
    np.fill_diagonal({out}, {count})
    {out}.sort(kind='stable')
    {out}.fill({count})
""")  # fmt: skip

# Runs of steps that a pass or a scheduler looks for. `{back1}` is the result of the step before.
_SOFTMAX = [
    Step("extreme", "{back1}.max(-1, keepdims=True)"),
    Step("monotone", "{back2} - {back1}"),
    Step("elementary", "np.exp({back1})"),
    Step("total", "{back1}.sum(-1, keepdims=True)"),
    Step("monotone", "{back2} / {back1}"),
]
IDIOMS = [
    [Step("monotone", "{single} + {like}"), *_SOFTMAX],
    [
        Step("mean", "{single}.mean(-1, keepdims=True)"),
        Step("monotone", "{single} - {back1}"),
        Step("monotone", "{back1} * {back1}"),
        Step("mean", "{back1}.mean(-1, keepdims=True)"),
        Step("monotone", "np.sqrt({back1} + 0.125)"),
        Step("monotone", "{back4} / {back1}"),
    ],
    [
        Step("total", "{single} @ {batched}"),
        Step("monotone", "{back1} * 0.25"),
        *_SOFTMAX,
        Step("total", "{back1} @ {batched}"),
    ],
]

# Each family is as likely as the number of times that it is listed.
FAMILIES = [
    *[ARITHMETIC] * 5,
    *[UFUNCS] * 4,
    *[VIEWS, MOVES] * 3,
    *[COMMON_REDUCTIONS, REDUCTIONS, PRODUCTS, POINTWISE, WRITES] * 2,
    *[STATISTICS + SELECTIONS, UNLOADED],
]
FORMS = list(dict.fromkeys(form for family in FAMILIES for form in family))
