"""ATen's distances between the rows of matrices, `cdist` and `pdist`, and their gradients."""

import math
from collections.abc import Sequence

from treadle import ops
from treadle.ir import DType, Gather, Op, Value
from treadle.ops import add, divide, elementwise, equal, less, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Table, constant, filled, total, typed
from treadle.plugins.torch._steps import Call

converts = Table()
_FEW_COLUMNS = 8  # they fill no vector, so each is summed by itself


def _raised(x: Value, power: float) -> Value:
    return x if power == 1 else multiply(x, x) if power == 2 else elementwise(Op.POW, x, power)


def norm(x: Value, power: float, axes: Sequence[int], *, rooted: bool = True) -> Value:
    """`torch.linalg.vector_norm` of floats. Unless it is `rooted`, just the sum of the powers."""
    if power == 0:
        return total(ops.cast(elementwise(Op.NE, x, 0), x.dtype), axes)
    sizes = x if power == 2 else elementwise(Op.ABS, x)
    if math.isinf(power):
        return ops.reduce(ops.Fold(Op.MAX if power > 0 else Op.MIN), sizes, axes)
    sums = total(_raised(sizes, power), axes)
    if not rooted:
        return sums
    return elementwise(Op.SQRT, sums) if power == 2 else _raised(sums, 1 / power)


def _lengths(differences: Value, power: float) -> Value:
    """Along the last axis. Unlike a norm, the count of those that are not zero passes NaN on."""
    if differences.shape[-1] == 0:
        return filled(differences.shape[:-1], 0, differences.dtype)
    if power == 0:
        sizes = elementwise(Op.CEIL, elementwise(Op.ABS, differences))
        return total(elementwise(Op.MIN, sizes, 1), [-1])
    return norm(differences, power, [-1])


def _differences(a: Value, b: Value) -> Value:
    """Of shape (..., rows of a, rows of b, columns)."""
    return subtract(ops.expand_dims(ops.widen(a), [-2]), ops.expand_dims(ops.widen(b), [-3]))


@converts("_cdist_forward")
def _between(call: Call, a: Value, b: Value, power: float, mode: int | None) -> Value:
    differences = _differences(a, b)
    if constant(power) == math.inf and call.on_cpu:  # this one kernel skips NaNs
        differences = where(ops.isnan(differences), 0, differences)
    return _lengths(differences, power)


def _gradient(gradient: Value, a: Value, b: Value, power: float, lengths: Value) -> Value:
    """That of `a`. Where two rows are equal their distance has no slope, and adds nothing."""
    differences = _differences(a, b)
    if power == 0:
        return filled((*differences.shape[:-2], a.shape[-1]), 0, a.dtype)
    gradient, lengths = (ops.expand_dims(ops.widen(x), [-1]) for x in (gradient, lengths))
    if isinstance(a.shape[-1], int) and 0 < a.shape[-1] < _FEW_COLUMNS:
        columns = (
            _differences(*(ops.slice_axis(x, -1, k, k + 1) for x in (a, b)))
            for k in range(a.shape[-1])
        )
        return ops.concatenate([_pulls(gradient, x, power, lengths) for x in columns], -1)
    return _pulls(gradient, differences, power, lengths)


def _pulls(gradient: Value, differences: Value, power: float, lengths: Value) -> Value:
    sizes = elementwise(Op.ABS, differences)
    signs = where(less(differences, 0), -1, ops.cast(less(0, differences), sizes.dtype))
    if power == 1:
        return total(multiply(gradient, signs), [-2])
    if power == math.inf:
        gaps = elementwise(Op.CEIL, elementwise(Op.ABS, subtract(sizes, lengths)))
        is_greatest = subtract(1, elementwise(Op.MIN, gaps, 1))
        return total(multiply(multiply(gradient, signs), is_greatest), [-2])
    slopes = differences if power == 2 else multiply(signs, _raised(sizes, power - 1))
    factors = where(equal(lengths, 0), 0, divide(gradient, _raised(lengths, power - 1)))
    terms = multiply(slopes, factors)
    return total(where(equal(differences, 0), 0, terms) if power < 1 else terms, [-2])


@converts("_cdist_backward")
def _between_gradient(
    call: Call, gradient: Value, a: Value, b: Value, power: float, lengths: Value
) -> Value:
    return _gradient(gradient, a, b, constant(power), lengths)


def _triangle(n: Value) -> Value:
    """How many pairs there are among `n` rows."""
    return elementwise(Op.SHR, multiply(n, subtract(n, 1)), 1)


@converts("_pdist_forward")
def _within(call: Call, x: Value, power: float) -> Value:
    """Counted from the end, the pairs form rows of 1, 2, 3 and so on, so a root finds the row."""
    count = x.shape[0] * (x.shape[0] - 1) // 2
    if count == 0:
        return filled([0], 0, x.dtype)
    back = ops.arange(count, count - 1, -1)
    # Rounded down, the root is the length of the row, or else one less.
    root = elementwise(Op.SQRT, ops.cast(add(back, back), DType.FLOAT32))
    length = ops.cast(ops.cast(root, DType.INT32), DType.INT64)
    length = add(length, ops.cast(ops.less_equal(_triangle(add(length, 1)), back), DType.INT64))
    last = typed(x.shape[0] - 1, DType.INT64)
    first, second = subtract(last, length), subtract(last, subtract(back, _triangle(length)))
    a, b = (ops.widen(Gather(x, ops.cast(k, DType.INT32), 0).output()) for k in (first, second))
    return _lengths(subtract(a, b), constant(power))


@converts("_pdist_backward")
def _within_gradient(call: Call, gradient: Value, x: Value, power: float, lengths: Value) -> Value:
    """As for `cdist(x, x)`, with the values of each pair on both sides of the diagonal."""
    if gradient.shape == (0,):
        return filled(x.shape, 0, x.dtype)
    j = ops.arange(x.shape[0])
    i = ops.expand_dims(j, [1])
    first, second = elementwise(Op.MIN, i, j), elementwise(Op.MAX, i, j)
    rows = typed(x.shape[0], DType.INT64)
    before = subtract(_triangle(rows), _triangle(subtract(rows, first)))
    pairs = elementwise(Op.MAX, add(before, subtract(subtract(second, first), 1)), 0)
    gradient, lengths = (
        where(equal(i, j), 0, Gather(of_pairs, pairs, 0).output())
        for of_pairs in (gradient, lengths)
    )
    return _gradient(gradient, x, x, constant(power), lengths)
