"""The standard composite ops."""

import functools
from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle._errors import InputError, IRError
from treadle.ir import (
    Array,
    Composite,
    Index,
    Op,
    Size,
    TensorType,
    Value,
    at_least,
    below,
    expect_equal,
)
from treadle.ops._complex._planes import Plane
from treadle.ops._elementwise import cast, constant, elementwise, widen
from treadle.ops._parts import complex, imag, on_parts, real
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import moments, reduce
from treadle.ops._views import (
    broadcast_shapes,
    broadcast_to,
    describe_shape,
    expand_dims,
    normalise_axis,
    squeeze,
    view,
)

_SHORT_DEPTH = 4
_JOINED_AT_ONCE = 16  # each element of a join is tested against every part


@attrs.frozen
class MatMul(Composite):
    """`left[..., m, k] @ right[..., k, n]`. `right` has the batch axes of `left`, or none."""

    name: ClassVar[str] = "matmul"

    left: Value
    right: Value

    def infer(self) -> tuple[TensorType, ...]:
        a, b = self.left.shape, self.right.shape
        if min(len(a), len(b)) < 2 or a[-1] != b[-2] or b[:-2] not in ((), a[:-2]):
            raise IRError(f"cannot multiply {self.left.type} by {self.right.type}")
        dtype = Op.MUL._result([self.left.dtype, self.right.dtype])
        return (TensorType(dtype, a[:-1] + b[-1:]),)

    def decompose(self) -> Sequence[Value]:
        dtype = self.left.dtype
        factors = expand_dims(self.left, [-1]), expand_dims(self.right, [-3])
        terms = elementwise(Op.MUL, *(cast(factor, dtype.accumulator) for factor in factors))
        return [cast(reduce(Fold(Op.ADD), terms, [-2]), dtype)]

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        left, right = operands
        wide = np.float64 if self.left.dtype.kind == "f" else left.dtype
        with np.errstate(all="ignore"):
            return [np.matmul(left, right, dtype=wide).astype(left.dtype)]


def _product(left: Value, right: Value) -> Value:
    """`MatMul`, extended to complex operands, for which it takes two or four real products."""
    if "c" not in (left.dtype.kind, right.dtype.kind):
        return MatMul(left, right).output()
    if left.dtype.kind == "c" and _is_real(right):
        return on_parts(lambda part: _product(part, real(right)), left)
    if _is_real(left):
        return on_parts(lambda part: _product(real(left), part), right)
    depth = left.shape[-1]
    if isinstance(depth, int) and 0 < depth <= _SHORT_DEPTH:  # written out, so that it fuses
        return functools.reduce(
            functools.partial(elementwise, Op.ADD), (_term(left, right, k) for k in range(depth))
        )
    if 1 in (left.shape[-2], right.shape[-1]):  # memory sets the pace, so read the matrix once
        terms = elementwise(Op.MUL, expand_dims(left, [-1]), expand_dims(right, [-3]))
        return reduce(Fold(Op.ADD), terms, [-2])
    a, b, c, d = real(left), imag(left), real(right), imag(right)
    return complex(
        elementwise(Op.SUB, _product(a, c), _product(b, d)),
        elementwise(Op.ADD, _product(a, d), _product(b, c)),
    )


def _term(left: Value, right: Value, k: int) -> Value:
    """Column `k` of the left matrices times row `k` of the right ones."""
    column = view(left, (*left.shape[:-1], 1), lambda out: (*out[:-1], k))
    row = view(right, (*right.shape[:-2], 1, right.shape[-1]), lambda out: (*out[:-2], k, out[-1]))
    return elementwise(Op.MUL, column, row)


def _is_real(value: Value) -> bool:
    return value.dtype.kind != "c" or Plane(imag(value)).number == 0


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


@attrs.frozen
class Softmax(Composite):
    """Softmax over a set of axes."""

    name: ClassVar[str] = "softmax"

    source: Value
    axes: tuple[int, ...]

    def decompose(self) -> Sequence[Value]:
        source = widen(self.source)
        peak = reduce(Fold(Op.MAX), source, self.axes, keepdims=True)
        weights = elementwise(Op.EXP, elementwise(Op.SUB, source, peak))
        # One division for a row. The total is at least 1, so its reciprocal cannot overflow.
        scale = elementwise(Op.DIV, 1, reduce(Fold(Op.ADD), weights, self.axes))
        scaled = elementwise(Op.MUL, weights, expand_dims(scale, self.axes))
        return [cast(scaled, self.source.dtype)]


@attrs.frozen
class Standardise(Composite):
    """Subtract the mean over `axes` and divide by the deviation: a layer norm with no weights."""

    name: ClassVar[str] = "standardise"

    source: Value
    epsilon: Value
    axes: tuple[int, ...]

    def decompose(self) -> Sequence[Value]:
        source = widen(self.source)
        _, centred, variance = moments(source, self.axes)
        epsilon = cast(self.epsilon, source.dtype)
        deviation = elementwise(Op.SQRT, elementwise(Op.ADD, variance, epsilon))
        scale = elementwise(Op.DIV, 1, deviation)  # one division for a row
        return [cast(elementwise(Op.MUL, centred, scale), self.source.dtype)]


@attrs.frozen
class Concat(Composite):
    """Arrays joined along an axis."""

    name: ClassVar[str] = "concat"

    parts: tuple[Value, ...]
    axis: int

    def infer(self) -> tuple[TensorType, ...]:
        axis, length = self.axis, sum(part.shape[self.axis] for part in self.parts)
        types = {
            TensorType(p.dtype, (*p.shape[:axis], length, *p.shape[axis + 1 :])) for p in self.parts
        }
        if len(types) != 1:
            raise IRError(f"cannot join {', '.join(str(part.type) for part in self.parts)}")
        return tuple(types)

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        return [np.concatenate(operands, self.axis)]

    def decompose(self) -> Sequence[Value]:
        axis, shape = self.axis, self.types[0].shape
        if len(self.parts) > _JOINED_AT_ONCE:
            starts = range(0, len(self.parts), _JOINED_AT_ONCE)
            runs = (Concat(self.parts[k : k + _JOINED_AT_ONCE], axis).output() for k in starts)
            return Concat(tuple(runs), axis).outputs
        true = constant(True)

        def before(start: Index) -> Value:
            return view(true, shape, lambda _: (), lambda out: below(out[axis], start))

        def padded(part: Value, start: Index) -> Value:
            return view(
                part,
                shape,
                lambda out: (*out[:axis], out[axis] - start, *out[axis + 1 :]),
                lambda out: at_least(out[axis], start) + below(out[axis], start + part.shape[axis]),
            )

        result, start = padded(self.parts[0], 0), self.parts[0].shape[axis]
        for part in self.parts[1:]:
            result = elementwise(Op.SELECT, before(start), result, padded(part, start))
            start += part.shape[axis]
        return [result]


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    """`numpy.concatenate`, for parts of one dtype."""
    if not parts:
        raise InputError("there is nothing to concatenate")
    first = parts[0].shape
    axis = normalise_axis(axis, len(first))
    problem = f"cannot join arrays along axis {axis}: they differ on another axis"
    for part in parts:
        if len(part.shape) != len(first) or not all(
            k == axis or expect_equal(extent, first[k], problem)
            for k, extent in enumerate(part.shape)
        ):
            raise InputError(
                f"cannot join {describe_shape(first)} and {describe_shape(part.shape)}"
                f" along axis {axis}"
            )
    aligned = (broadcast_to(p, (*first[:axis], p.shape[axis], *first[axis + 1 :])) for p in parts)
    return on_parts(lambda *planes: Concat(planes, axis).output(), *aligned)


def stack(parts: Sequence[Value], axis: int) -> Value:
    """`numpy.stack`, for parts of one dtype."""
    rows = [expand_dims(part, [axis]) for part in parts]
    return rows[0] if len(rows) == 1 else concatenate(rows, axis)
