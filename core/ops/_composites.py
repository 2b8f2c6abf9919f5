"""The standard composite ops."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle._errors import InputError, IRError
from treadle.ir import (
    Array,
    Composite,
    DType,
    Index,
    Op,
    Size,
    TensorType,
    Value,
    at_least,
    below,
    expect_equal,
)
from treadle.ops._elementwise import cast, constant, elementwise, widen
from treadle.ops._parts import on_parts
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import moments, reduce
from treadle.ops._views import (
    broadcast_to,
    describe_shape,
    expand_dims,
    normalise_axis,
    view,
)

_JOINED_AT_ONCE = 16  # each element of a join is tested against every part


@attrs.frozen
class MatMul(Composite):
    """`left[..., m, k] @ right[..., k, n]`. `right` has the batch axes of `left`, or none.

    Of booleans, it says whether both factors of any term are true.
    """

    name: ClassVar[str] = "matmul"

    left: Value
    right: Value

    def infer(self) -> tuple[TensorType, ...]:
        a, b = self.left.shape, self.right.shape
        if min(len(a), len(b)) < 2 or a[-1] != b[-2] or b[:-2] not in ((), a[:-2]):
            raise IRError(f"cannot multiply {self.left.type} by {self.right.type}")
        times = Op.AND if self.left.dtype is DType.BOOL else Op.MUL
        dtype = times._result([self.left.dtype, self.right.dtype])
        return (TensorType(dtype, a[:-1] + b[-1:]),)

    def decompose(self) -> Sequence[Value]:
        dtype = self.left.dtype
        factors = expand_dims(self.left, [-1]), expand_dims(self.right, [-3])
        if dtype is DType.BOOL:
            return [reduce(Fold(Op.OR), elementwise(Op.AND, *factors), [-2])]
        terms = elementwise(Op.MUL, *(cast(factor, dtype.accumulator) for factor in factors))
        return [cast(reduce(Fold(Op.ADD), terms, [-2]), dtype)]

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        left, right = operands
        wide = np.float64 if self.left.dtype.kind == "f" else left.dtype
        with np.errstate(all="ignore"):
            return [np.matmul(left, right, dtype=wide).astype(left.dtype)]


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
