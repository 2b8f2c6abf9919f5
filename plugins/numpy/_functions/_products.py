"""NumPy's sums of products: matrix products, contractions, norms and convolutions."""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import InputError, ops
from treadle.ir import (
    DType,
    Index,
    Mask,
    Op,
    Value,
    at_least,
    below,
    expect_equal,
    is_less,
    is_run_time,
    maximum,
    minimum,
    product,
    specialise,
)
from treadle.plugins.numpy._functions._elementwise._ufuncs import loop_operands
from treadle.plugins.numpy._functions._operands import (
    Converters,
    array_of,
    chosen_axes,
    flat,
    inexact,
    is_sequence,
    need_at_most,
    need_option,
    need_rank,
    need_shape,
    promoted,
    whole,
    whole_numbers,
    with_rank,
)
from treadle.plugins.numpy._tracer._base import Trace

_FEW_RESULTS = 32  # of a convolution. Fewer would not fill a tile, so each is a dot product


def _summed(build: Callable[..., Value], *operands: Value) -> Value:
    """A sum of products. For booleans it says whether any product is true."""
    if operands[0].dtype is not DType.BOOL:
        return build(*operands)
    return ops.cast(build(*(ops.cast(value, DType.INT64) for value in operands)), DType.BOOL)


def _matmul(
    trace: Trace, a: Any, b: Any, /, *, dtype: Any = None, casting: str = "same_kind"
) -> Value:
    return ops.matmul(*loop_operands(trace, np.matmul, (a, b), dtype, casting))


def _contract(a: Value, b: Value, left: Sequence[int], right: Sequence[int]) -> Value:
    left, right = ops.normalise_axes(left, len(a.shape)), ops.normalise_axes(right, len(b.shape))
    shared = [a.shape[k] for k in left]
    pairs, problem = zip(shared, right, strict=False), "cannot sum axes whose extents differ"
    if len(left) != len(right) or not all(expect_equal(n, b.shape[k], problem) for n, k in pairs):
        raise InputError(
            f"cannot sum axes {left} of {ops.describe_shape(a.shape)} with {right} of"
            f" {ops.describe_shape(b.shape)}"
        )
    rows = [k for k in range(len(a.shape)) if k not in left]
    columns = [k for k in range(len(b.shape)) if k not in right]
    height, width = [a.shape[k] for k in rows], [b.shape[k] for k in columns]
    if not left:
        return ops.ufunc(Op.MUL, ops.reshape(a, height + [1] * len(width)), b)
    a = ops.reshape(ops.transpose(a, [*rows, *left]), [product(height), product(shared)])
    b = ops.reshape(ops.transpose(b, [*right, *columns]), [product(shared), product(width)])
    return ops.reshape(ops.matmul(a, b), height + width)


def _dot(right_axis: int, trace: Trace, a: Any, b: Any) -> Value:
    left, right = promoted(trace, (a, b))
    if not (left.shape and right.shape):
        return _contract(left, right, [], [])
    if right_axis == -2 and len(right.shape) <= 2:
        return ops.matmul(left, right)
    return _contract(left, right, [-1], [right_axis])


def _tensordot(trace: Trace, a: Any, b: Any, axes: Any = 2) -> Value:
    left, right = promoted(trace, (a, b))
    if not is_sequence(axes):
        axes = range(-whole(axes), 0), range(whole(axes))
    if len(axes) != 2:
        raise InputError("the axes of tensordot are a number or a pair")
    return _contract(left, right, whole_numbers(axes[0]), whole_numbers(axes[1]))


def _flat_product(axes: list[int], trace: Trace, a: Any, b: Any) -> Value:
    left, right = promoted(trace, (a, b))
    return _contract(flat(left), flat(right), axes, axes)


def _vdot(trace: Trace, a: Any, b: Any) -> Value:
    return _flat_product([0], trace, array_of(trace, a).conj(), b)


def _vector_outer(trace: Trace, x1: Any, x2: Any, /) -> Value:
    left, right = (need_rank(x, "linalg.outer", 1, 1) for x in promoted(trace, (x1, x2)))
    return _contract(left, right, [], [])


def _vecdot(trace: Trace, x1: Any, x2: Any, /, *, axis: int = -1, dtype: Any = None) -> Any:
    a, b = (np.moveaxis(array_of(trace, v), axis, -1) for v in promoted(trace, (x1, x2), dtype))
    return (a.conj()[..., None, :] @ b[..., None])[..., 0, 0][()]


def _matvec(trace: Trace, x1: Any, x2: Any, /) -> Any:
    need_rank(trace.value(x1), "matvec", 2)
    return (array_of(trace, x1) @ array_of(trace, x2)[..., None])[..., 0]


def _vecmat(trace: Trace, x1: Any, x2: Any, /) -> Any:
    need_rank(trace.value(x2), "vecmat", 2)
    return (array_of(trace, x1).conj()[..., None, :] @ array_of(trace, x2))[..., 0, :]


def _einsum(
    trace: Trace,
    *operands: Any,
    dtype: Any = None,
    casting: str = "safe",
    optimize: Any = False,
) -> Value:
    """`optimize` is ignored, since the order is always chosen."""
    if isinstance(operands[0], str):
        equation, arrays = operands[0], operands[1:]
    else:
        letters = string.ascii_uppercase + string.ascii_lowercase

        def term(labels: Any) -> str:
            return "".join("..." if label is Ellipsis else letters[label] for label in labels)

        equation = ",".join(map(term, operands[1::2]))
        equation += f"->{term(operands[-1])}" if len(operands) % 2 else ""
        arrays = operands[: len(operands) // 2 * 2 : 2]
    values = promoted(trace, arrays, dtype, casting)
    return ops.einsum(equation, values)


def _kron(trace: Trace, a: Any, b: Any) -> Value:
    pair = promoted(trace, (a, b))
    rank = max(len(value.shape) for value in pair)
    left, right = (with_rank(value, rank) for value in pair)
    blocks = ops.expand_dims(left, range(1, 2 * rank, 2))
    result = ops.ufunc(Op.MUL, blocks, ops.expand_dims(right, range(0, 2 * rank, 2)))
    return ops.reshape(result, [m * n for m, n in zip(left.shape, right.shape, strict=True)])


def _vectors(trace: Trace, value: Value, axis: int) -> Any:
    """The array with this axis last. If the data decides its length, that must be 3."""
    moved = trace.value(np.moveaxis(array_of(trace, value), axis, -1))
    if is_run_time(moved.shape[-1]):
        moved = need_shape(moved, (*moved.shape[:-1], 3), "the vectors of a cross product")
    return array_of(trace, moved)


def _cross(
    trace: Trace,
    a: Any,
    b: Any,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Any:
    *axes, last = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    pairs = zip(promoted(trace, (a, b)), axes, strict=True)
    u, v = (_vectors(trace, value, number) for value, number in pairs)
    if u.shape[-1] == v.shape[-1] == 2:
        return u[..., 0] * v[..., 1] - u[..., 1] * v[..., 0]
    if u.shape[-1] not in (2, 3) or v.shape[-1] not in (2, 3):
        raise InputError("a cross product takes vectors of 2 or 3 elements")
    if u.shape[-1] == 2 or v.shape[-1] == 2:  # the third element that one lacks is in no product
        plane, space = (u, v) if u.shape[-1] == 2 else (v, u)
        x, y = plane[..., 1] * space[..., 2], plane[..., 0] * space[..., 2]
        z = u[..., 0] * v[..., 1] - u[..., 1] * v[..., 0]
        return np.stack([x, -y, z] if plane is u else [-x, y, z], last)
    parts = [u[..., j] * v[..., k] - u[..., k] * v[..., j] for j, k in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, last)


def _matrix_power(trace: Trace, a: Any, n: int) -> Any:
    value, exponent = need_rank(trace.value(a), "matrix_power", 2), whole(n, "the exponent")
    if not expect_equal(value.shape[-2], value.shape[-1], "a matrix is not square"):
        raise InputError(f"{ops.describe_shape(value.shape)} is not square")
    if exponent < 0:
        value, exponent = trace.value(np.linalg.inv(array_of(trace, value))), -exponent
    if exponent == 0:
        ones = ops.equal(ops.diagonal_numbers(value.shape), 0)
        return ops.broadcast_to(ops.cast(ones, value.dtype), value.shape)
    result = x = array_of(trace, value)
    for bit in f"{exponent:b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result


def _vector_norm(
    trace: Trace, x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Any:
    if isinstance(ord, str):
        raise InputError(f"vectors have no norm of order {ord!r}")
    x = inexact(trace, x)
    total = functools.partial(np.sum, axis=axis, keepdims=keepdims)
    if x.dtype.kind == "c":
        if ord is None or ord == 2:
            return np.sqrt(total(x.real * x.real + x.imag * x.imag))
        x = abs(x)
    if ord is None or ord == 2:
        wide = array_of(trace, x, DType.of(x.dtype).accumulator.numpy)
        return np.sqrt(total(wide * wide)).astype(x.dtype)
    if ord == math.inf:
        return np.max(abs(x), axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return np.min(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return total((x != 0).astype(x.dtype))
    return total(abs(x)) if ord == 1 else total(abs(x) ** float(ord)) ** (1 / float(ord))


def _norm(trace: Trace, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = chosen_axes(trace.value(x), axis)
    if len(axes) == 1 or (axis is None and ord is None):
        return _vector_norm(trace, x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise InputError(f"a norm takes one axis or two, not {len(axes)}")
    if ord in (None, "fro", "f"):
        return _vector_norm(trace, x, axis=axes, keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        singular = np.linalg.svdvals(np.moveaxis(array_of(trace, x), axes, (-2, -1)))
        order = {2: math.inf, -2: -math.inf, "nuc": 1}[ord]
        norm = _vector_norm(trace, singular, axis=-1, ord=order)
        return np.expand_dims(norm, axes) if keepdims else norm
    if ord not in (1, -1, math.inf, -math.inf):
        raise InputError(f"matrices have no norm of order {ord!r}")
    sums = np.sum(abs(inexact(trace, x)), axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    if ord < 0:
        return np.min(sums, axes, keepdims=keepdims)
    return np.max(sums, axes, keepdims=keepdims, initial=0)


def _slide(reverses: bool, trace: Trace, a: Any, v: Any, mode: str) -> Value:
    need_option("mode", mode, "full", "same", "valid")
    signal, taps = (
        need_rank(with_rank(x, 1), "a convolution", 1, 1) for x in promoted(trace, (a, v))
    )
    for operand in (signal, taps):
        need_at_most(1, operand.shape[0], "an empty array cannot be convolved")
    if is_run_time(signal.shape[0]) or is_run_time(taps.shape[0]):
        return _slide_any_lengths(signal, taps if reverses else ops.flip(taps, [0]), mode, reverses)
    if swaps := is_less(signal.shape[0], taps.shape[0]):
        signal, taps = taps, signal
    length, size = signal.shape[0], specialise(taps.shape[0])
    if mode == "valid" and isinstance(length, int) and length - size < _FEW_RESULTS:
        windows = ops.slide(signal, [ops.Window(size)], 0)
        taps = ops.broadcast_to(ops.flip(taps, [0]) if reverses else taps, windows.shape)
        result = _summed(_row_products, windows, taps)
    else:
        # What the mode cuts from each end of the full convolution.
        before = {"full": 0, "same": (size - 1) // 2, "valid": size - 1}[mode]
        window = ops.Window(size, before=before, after=size // 2 if mode == "same" else before)
        taps = taps if reverses else ops.flip(taps, [0])
        result = _filtered(window, signal, taps)
    return ops.flip(result, [0]) if swaps and not reverses else result


def _filtered(window: ops.Window, signal: Value, taps: Value) -> Value:
    """NumPy's convolution is a transposed one: each sample adds its multiple of the taps."""
    if signal.dtype is DType.BOOL:
        counts = _filtered(window, *(ops.cast(x, DType.FLOAT32) for x in (signal, taps)))
        return ops.cast(counts, DType.BOOL)
    if signal.dtype.kind == "c":
        (a, b), (c, d) = ((ops.real(x), ops.imag(x)) for x in (signal, taps))
        ac, bd, ad, bc = (_filtered(window, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
        return ops.complex(ops.subtract(ac, bd), ops.add(ad, bc))
    signal, taps = (ops.expand_dims(x, [0, 1]) for x in (signal, taps))
    return ops.squeeze(ops.convolve_transposed(signal, taps, [window]), [0, 1])


def _row_products(x: Value, y: Value) -> Value:
    terms = ops.multiply(ops.widen(x), ops.widen(y))
    return ops.cast(ops.reduce(ops.Fold(Op.ADD), terms, [1]), x.dtype)


def _slide_any_lengths(signal: Value, taps: Value, mode: str, reverses: bool) -> Value:
    """Part of the full convolution, for operands of which either may turn out to be the longer."""
    (n,), (m,) = signal.shape, taps.shape
    shorter, longer = minimum(n, m), maximum(n, m)
    swaps = 0 if reverses else minimum(longer - n, 1)  # a correlation then centres the other way
    start, count = {
        "full": (0, n + m - 1),
        "same": ((shorter - 1 + swaps) // 2, longer),
        "valid": (shorter - 1, longer - shorter + 1),
    }[mode]
    if not is_run_time(n):
        signal, taps, n, m = taps, signal, m, n

    def inside(at: Sequence[Index]) -> Mask:
        return at_least(start + at[0] - at[1], 0) + below(start + at[0] - at[1], n)

    windows = ops.view(signal, [count, m], lambda at: [start + at[0] - at[1]], inside)
    return _summed(_row_products, windows, ops.view(taps, [count, m], lambda at: at[1:], inside))


def _trace(
    trace: Trace, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Any:
    return np.sum(np.diagonal(array_of(trace, a), offset, axis1, axis2), -1, dtype)


CONVERTERS: Converters = {
    **dict.fromkeys(("matmul", "linalg.matmul"), _matmul),
    **dict.fromkeys(("tensordot", "linalg.tensordot"), _tensordot),
    **dict.fromkeys(("vecdot", "linalg.vecdot"), _vecdot),
    "matvec": _matvec,
    "vecmat": _vecmat,
    "dot": functools.partial(_dot, -2),
    "inner": functools.partial(_dot, -1),
    "vdot": _vdot,
    "outer": functools.partial(_flat_product, []),
    "einsum": _einsum,
    "kron": _kron,
    "cross": _cross,
    "trace": _trace,
    "linalg.outer": _vector_outer,
    "linalg.cross": lambda trace, x1, x2, /, *, axis=-1: _cross(trace, x1, x2, axis=axis),
    "linalg.trace": lambda trace, x, /, *, offset=0, dtype=None: _trace(
        trace, x, offset, -2, -1, dtype
    ),
    "linalg.matrix_power": _matrix_power,
    "linalg.norm": _norm,
    "linalg.vector_norm": _vector_norm,
    "linalg.matrix_norm": lambda trace, x, /, *, keepdims=False, ord="fro": _norm(
        trace, x, ord, (-2, -1), keepdims
    ),
    "convolve": lambda trace, a, v, mode="full": _slide(True, trace, a, v, mode),
    "correlate": lambda trace, a, v, mode="valid": _slide(
        False, trace, a, array_of(trace, v).conj(), mode
    ),
}
