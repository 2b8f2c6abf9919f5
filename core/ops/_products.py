"""`matmul` for every dtype, as one real `MatMul` or, where that would not pay, as a plain sum.

A complex matrix lies in memory as a real one of twice the width, so one real product serves:

    [re im] @ [ re  im]  =  [re im]       the right operand is doubled, or
              [-im  re]

    [re] @ [re im]  =  [rr ri]            the result is, and is then folded: rr - ii, ri + ir
    [im]               [ir ii]
"""

import functools

from treadle._errors import InputError
from treadle.ir import (
    Complex,
    DType,
    Index,
    Interleave,
    Map,
    Op,
    Parts,
    Value,
    Var,
    View,
    at_most,
    expect_equal,
    flatten,
    product,
    stride,
)
from treadle.ops._complex._planes import Plane
from treadle.ops._composites import MatMul
from treadle.ops._elementwise import cast, constant, elementwise
from treadle.ops._parts import complex, imag, on_parts, real
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import (
    broadcast_shapes,
    broadcast_to,
    describe_shape,
    expand_dims,
    reshape,
    squeeze,
    swap_axes,
    take_one,
    view,
)

_TINY_DEPTH = 4  # up to which a complex product is written out
_SHORT_DEPTH = 8  # the same, if a copy of the right operand would serve only a few rows
_SHORT_SIDE = 32  # a complex matrix with a shorter side would not repay a copy of its vector
_UNKNOWN_EXTENT = 1000


def likely_extent(extent: Index) -> int:
    """What an extent counts as in a choice that changes only cost and rounding. It asks nothing."""
    return extent if isinstance(extent, int) else _UNKNOWN_EXTENT


def matmul(left: Value, right: Value) -> Value:
    """`numpy.matmul`, with its rules for vectors and for batch axes.

    If either operand is complex, the other may be real, of the type of its parts.
    """
    a = expand_dims(left, [0]) if len(left.shape) == 1 else left
    b = expand_dims(right, [1]) if len(right.shape) == 1 else right
    problem = "cannot multiply matrices whose inner extents differ"
    if not (a.shape and b.shape and expect_equal(a.shape[-1], b.shape[-2], problem)):
        raise InputError(
            f"cannot multiply matrices {describe_shape(left.shape)} and"
            f" {describe_shape(right.shape)}"
        )
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if all(extent == 1 for extent in b.shape[:-2]):
        b = squeeze(b, range(len(b.shape) - 2))
    b = broadcast_to(b, (*(batch if len(b.shape) > 2 else ()), a.shape[-1], b.shape[-1]))
    result = _product(broadcast_to(a, batch + a.shape[-2:]), b)
    vector_axes = [axis for axis, side in ((-2, left), (-1, right)) if len(side.shape) == 1]
    return squeeze(result, vector_axes)


def _product(left: Value, right: Value) -> Value:
    if "c" in (left.dtype.kind, right.dtype.kind):
        return _complex_product(left, right)
    are_dots = left.shape[-2] == right.shape[-1] == 1 and product(right.shape[:-2]) != 1
    if are_dots and left.dtype is right.dtype is not DType.BOOL:
        return _sum_of_terms(left, right)  # which can run a dot product in each lane
    return MatMul(left, right).output()


def _sum_of_terms(left: Value, right: Value) -> Value:
    factors = expand_dims(left, [-1]), expand_dims(right, [-3])
    terms = elementwise(Op.MUL, *(cast(factor, factor.dtype.accumulator) for factor in factors))
    return cast(reduce(Fold(Op.ADD), terms, [-2]), left.dtype)


def _complex_product(left: Value, right: Value) -> Value:
    if left.dtype.kind == "c" and _is_real(right):
        return on_parts(lambda part: _product(part, real(right)), left)
    if _is_real(left):
        return on_parts(lambda part: _product(real(left), part), right)
    rows = likely_extent(product(left.shape[len(right.shape) - 2 : -1]))
    depth, columns = map(likely_extent, right.shape[-2:])
    is_right_reused = len(right.shape) == 2 and rows > _SHORT_DEPTH
    if 0 < depth <= (_TINY_DEPTH if is_right_reused else _SHORT_DEPTH):  # so that it fuses
        terms = (_term(left, right, k) for k in range(depth))
        return functools.reduce(functools.partial(elementwise, Op.ADD), terms)
    if 1 in (rows, columns) and min(rows * columns, depth) < _SHORT_SIDE:
        return _sum_of_terms(left, right)
    # Whichever of the three matrices is by far the largest is used as it lies in memory.
    if depth <= min(rows, columns):
        return _with_doubled_right(left, right)
    if rows >= min(depth, 4 * columns) and not _is_by_columns(left):
        return _with_doubled_right(left, right)
    if columns >= 4 * rows and _is_by_columns(right) and len(left.shape) == len(right.shape):
        return swap_axes(_with_doubled_right(swap_axes(right), swap_axes(left)))
    return _with_doubled_result(left, right)


def _is_real(value: Value) -> bool:
    return value.dtype.kind != "c" or Plane(imag(value)).number == 0


def _is_by_columns(matrix: Value) -> bool:
    """Whether it is the transpose of an array that is stored, or is computed from one."""
    if 1 in matrix.shape[-2:]:
        return False
    axes = tuple(map(Var, matrix.shape))
    value, indices = matrix, tuple(axis + 0 for axis in axes)
    while value.node.inputs and isinstance(value.node, View | Map | Complex | Parts):
        if isinstance(value.node, View):
            indices = value.node.locate(indices)[0]
        value = value.node.inputs[0]
    return stride(flatten(indices, value.shape), axes[-2]) == 1


def _term(left: Value, right: Value, k: int) -> Value:
    """Column `k` of the left matrices times row `k` of the right ones."""
    column = view(left, (*left.shape[:-1], 1), lambda out: (*out[:-1], k))
    row = view(right, (*right.shape[:-2], 1, right.shape[-1]), lambda out: (*out[:-2], k, out[-1]))
    return elementwise(Op.MUL, column, row)


def _side_by_side(matrix: Value) -> Value:
    """The real matrix of twice the width. It costs nothing if the complex one is stored so."""
    pairs = Interleave(real(matrix), imag(matrix)).output()
    return reshape(pairs, (*matrix.shape[:-1], 2 * matrix.shape[-1]))


def _parts_of(matrix: Value) -> tuple[Value, Value]:
    """The inverse of `_side_by_side`."""
    pairs = reshape(matrix, (*matrix.shape[:-1], matrix.shape[-1] // 2, 2))
    return take_one(pairs, -1, 0), take_one(pairs, -1, 1)


def _with_doubled_right(left: Value, right: Value) -> Value:
    *batch, depth, columns = right.shape
    shape = (*batch, depth, 2, columns)
    is_upper = view(constant(True), shape, lambda _: (), lambda out: at_most(out[-2], 0))
    re, im = (expand_dims(part(right), [-2]) for part in (real, imag))
    re, im = (broadcast_to(part, shape) for part in (re, im))  # or else `-im` would be stored
    doubled = complex(
        elementwise(Op.SELECT, is_upper, re, elementwise(Op.NEG, im)),
        elementwise(Op.SELECT, is_upper, im, re),
    )
    factor = reshape(_side_by_side(doubled), (*batch, 2 * depth, 2 * columns))
    return complex(*_parts_of(MatMul(_side_by_side(left), factor).output()))


def _stacked(matrix: Value) -> Value:
    """The real matrix of twice the height: each row's real parts, and then its imaginary parts."""
    if _is_by_columns(matrix):
        return swap_axes(_side_by_side(swap_axes(matrix)))
    *batch, rows, columns = matrix.shape
    pairs = reshape(_side_by_side(matrix), (*matrix.shape, 2))
    return reshape(swap_axes(pairs), (*batch, 2 * rows, columns))


def _with_doubled_result(left: Value, right: Value) -> Value:
    wide = swap_axes(_stacked(swap_axes(right))) if _is_by_columns(right) else _side_by_side(right)
    products = MatMul(_stacked(left), wide).output()
    blocks = reshape(products, (*left.shape[:-1], 2, products.shape[-1]))
    (rr, ri), (ir, ii) = (_parts_of(take_one(blocks, -2, part)) for part in (0, 1))
    return complex(elementwise(Op.SUB, rr, ii), elementwise(Op.ADD, ri, ir))
