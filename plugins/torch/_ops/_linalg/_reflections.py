"""ATen's QR factorisation, by Householder's reflections with LAPACK's signs."""

from treadle import ops
from treadle.ir import Index, Op, Value, minimum
from treadle.ops import divide, elementwise, equal, less, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Table, filled, typed
from treadle.plugins.torch._ops._linalg._stacks import (
    around,
    batch_of,
    column,
    diagonal,
    down_columns,
    identity,
    numbers,
    repeat,
    require_small,
    row,
    stacked,
    stacked_vectors,
    unstacked,
    unstacked_vectors,
)
from treadle.plugins.torch._steps import Call

converts = Table()


def _length(x: Value) -> Value:
    """Of a column, scaled so that its squares stay in range."""
    largest = down_columns(Op.MAX, elementwise(Op.ABS, x))
    shares = divide(x, where(equal(largest, 0), 1, largest))
    return multiply(largest, elementwise(Op.SQRT, down_columns(Op.ADD, multiply(shares, shares))))


def _reflected(x: Value, k: Index, tail: Value, scale: Value) -> Value:
    """`x - scale * v @ v.T @ x`, where `v` has a one in row `k` and the `tail` below it."""
    is_above = less(numbers(x, 0), ops.size_value(k))
    v = around(numbers(x, 0), k, typed(0, x.dtype), typed(1, x.dtype), tail)
    shares = multiply(scale, down_columns(Op.ADD, where(is_above, 0, multiply(v, x))))
    return where(ops.bitwise_or(is_above, equal(scale, 0)), x, subtract(x, multiply(v, shares)))


def _factored(a: Value) -> list[Value]:
    """LAPACK's `geqrf`: R with the tails of the reflections below it, and their scales."""

    def clear_column(k: Index, a: Value, scales: Value) -> list[Value]:
        here, rows, entries = ops.size_value(k), numbers(a, 0), column(a, k)
        head, rest = row(entries, k), _length(where(less(here, rows), entries, 0))
        is_clear = equal(rest, 0)
        image = elementwise(Op.NEG, ops.copysign(elementwise(Op.HYPOT, head, rest), head))
        scale = where(is_clear, 0, divide(subtract(image, head), image))
        tail = where(is_clear, entries, divide(entries, subtract(head, image)))
        stored = around(rows, k, entries, where(is_clear, head, image), tail)
        a = around(numbers(a, 1), k, a, stored, _reflected(a, k, tail, scale))
        return [a, where(equal(numbers(scales, 0), here), scale, scales)]

    blank = filled(diagonal(a).shape, 0, a.dtype)
    return repeat(clear_column, blank.shape[0], a, blank)


def _times_q(tails: Value, scales: Value, x: Value, *, transpose: bool = False) -> Value:
    """`Q @ x`, or `Q.T @ x`."""
    count = scales.shape[0]

    def reflect(trip: Index, x: Value) -> list[Value]:
        k = trip if transpose else count - 1 - trip
        return [_reflected(x, k, column(tails, k), row(scales, k))]

    return repeat(reflect, count, x)[0]


@converts("geqrf")
def _geqrf(call: Call, a: Value) -> list[Value]:
    require_small(call, a)
    tails, scales = _factored(stacked(a, batch := a.shape[:-2]))
    return [unstacked(tails, batch), unstacked_vectors(scales, batch)]


@converts("linalg_qr")
def _qr(call: Call, a: Value, mode: str) -> list[Value]:
    require_small(call, a)
    *batch, height, width = a.shape
    tails, scales = _factored(stacked(a, batch))
    rank = height if mode == "complete" else minimum(height, width)
    r = ops.view(unstacked(tails, batch), [*batch, rank, width], lambda at: at)
    q = unstacked(_times_q(tails, scales, identity((height, rank, tails.shape[2]), a.dtype)), batch)
    return [filled([0], 0, a.dtype) if mode == "r" else q, ops.triangle(r, upper=True)]


@converts("linalg_householder_product")
def _householder_product(call: Call, tails: Value, scales: Value) -> Value:
    require_small(call, tails)
    tails = stacked(tails, batch := tails.shape[:-2])
    q = _times_q(tails, stacked_vectors(scales, batch), identity(tails.shape, tails.dtype))
    return unstacked(q, batch)


@converts("ormqr")
def _ormqr(call: Call, tails: Value, scales: Value, x: Value, left: bool, transpose: bool) -> Value:
    if not left:
        return ops.swap_axes(_ormqr(call, tails, scales, ops.swap_axes(x), True, not transpose))
    require_small(call, tails)
    batch = batch_of(tails, x)
    tails, scales, x = stacked(tails, batch), stacked_vectors(scales, batch), stacked(x, batch)
    return unstacked(_times_q(tails, scales, x, transpose=transpose), batch)
