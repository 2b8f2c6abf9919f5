"""Build reductions and scans."""

import functools
from collections.abc import Callable, Sequence

from treadle._errors import UnsupportedError
from treadle.ir import DType, Index, Map, Op, Reduce, Reducer, Scan, Value, maximum, product
from treadle.ops._elementwise import cast, constant, elementwise, size_value, widen
from treadle.ops._parts import complex, imag, real
from treadle.ops._reducing._recorded import record
from treadle.ops._reducing._reducers import (
    ArgExtreme,
    ComplexProduct,
    Fold,
    LogSumExp,
    Together,
    Welford,
)
from treadle.ops._views import (
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    normalise_axes,
    normalise_axis,
    view,
)

_CACHED_ROW = 1 << 16  # elements; a row this long is still in cache for a second pass
_NEIGHBOURS = 1024  # how many rows that lie side by side in memory are read together


def _accumulated(
    build: Callable[..., Reduce | Scan], reducer: Reducer, operands: Sequence[Value]
) -> tuple[Value, ...]:
    """The outputs of `build(reducer, operands)`, with a standard reducer working in float32 on
    16-bit floats. Any other reducer chooses the types of its state itself."""
    dtype = operands[0].dtype
    if dtype.kind == "c":
        return (_accumulated_complex(build, reducer, operands[0]),)
    if not isinstance(reducer, Fold | ArgExtreme | Welford | LogSumExp):
        return build(reducer, tuple(operands)).outputs
    node = build(reducer, tuple(map(widen, operands)))
    return tuple(cast(v, dtype) if v.dtype is dtype.accumulator else v for v in node.outputs)


def _accumulated_complex(
    build: Callable[..., Reduce | Scan], reducer: Reducer, source: Value
) -> Value:
    parts = real(source), imag(source)
    if reducer == Fold(Op.ADD):
        both = Together((reducer, reducer), ((source.dtype.real,),) * 2)
        return complex(*build(both, parts).outputs)
    if reducer == Fold(Op.MUL):
        return complex(*build(ComplexProduct(), parts).outputs)
    raise UnsupportedError(
        f"complex numbers can be summed and multiplied, but not reduced by {reducer}. Use their"
        " magnitudes or their real parts."
    )


def reduce(
    reducer: Reducer, source: Value, axes: Sequence[int], *, keepdims: bool = False
) -> Value:
    """The first output of a reduction over any set of axes."""
    reduced = tuple(sorted(normalise_axes(axes, len(source.shape))))
    build = functools.partial(Reduce, axes=reduced)
    length = product(source.shape[axis] for axis in reduced)
    if isinstance(reducer, ArgExtreme):
        if source.dtype is DType.BOOL:  # nothing beats 255 or 0, so the search can stop there
            source = elementwise(Op.SELECT, source, constant(255, DType.UINT8), 0)
        if source.dtype.itemsize <= 4 and isinstance(length, int) and length < 2**31:
            reducer = ArgExtreme(reducer.op, positions=DType.INT32)
    if reducer == Fold(Op.ADD) and (terms := _small_terms(source, length)):
        result = cast(build(reducer, (cast(terms, DType.INT32),)).output(), source.dtype)
    else:
        result = _accumulated(build, reducer, [source])[0]
    return expand_dims(result, reduced) if keepdims else result


def _small_terms(source: Value, length: Index) -> Value | None:
    """The narrow integers that were widened to 64 bits for a sum, if that sum fits in 32."""
    match source.node:
        case Map(Op.CAST, [terms], DType.INT64 | DType.UINT64) if terms.dtype.kind in "biu":
            bits = 1 if terms.dtype is DType.BOOL else 8 * terms.dtype.itemsize
            if isinstance(length, int) and length * (2**bits - 1) < 2**31:
                return terms
    return None


def scan(reducer: Reducer, source: Value, axis: int) -> Value:
    """The first output of a scan."""
    along = normalise_axis(axis, len(source.shape))
    return _accumulated(functools.partial(Scan, axis=along), reducer, [source])[0]


def _broadcast(operands: Sequence[Value]) -> list[Value]:
    shape = broadcast_shapes(*(value.shape for value in operands))
    return [broadcast_to(value, shape) for value in operands]


def reduce_many(
    reducer: Reducer, operands: Sequence[Value], axes: Sequence[int], *, keepdims: bool = False
) -> tuple[Value, ...]:
    """Every output of a reduction of operands that broadcast together.

    A reducer of your own is checked against its laws, and is recorded as the expressions that it
    builds, so that the program's key covers whatever its methods read.
    """
    operands = _broadcast(operands)
    recorded = record(reducer, [value.dtype for value in operands], reorders=True)
    reduced = tuple(sorted(normalise_axes(axes, len(operands[0].shape))))
    results = _accumulated(functools.partial(Reduce, axes=reduced), recorded, operands)
    return tuple(expand_dims(result, reduced) if keepdims else result for result in results)


def scan_many(reducer: Reducer, operands: Sequence[Value], axis: int) -> tuple[Value, ...]:
    """Every output of a scan, with operands and a reducer as for `reduce_many`."""
    operands = _broadcast(operands)
    recorded = record(reducer, [value.dtype for value in operands], reorders=False)
    along = normalise_axis(axis, len(operands[0].shape))
    return _accumulated(functools.partial(Scan, axis=along), recorded, operands)


def mean(source: Value, axes: Sequence[int], *, keepdims: bool = False) -> Value:
    """The sum of floats over their count."""
    total = reduce(Fold(Op.ADD), widen(source), axes)
    count = size_value(product(source.shape[axis] for axis in axes))
    result = cast(elementwise(Op.DIV, total, cast(count, total.dtype)), source.dtype)
    return expand_dims(result, axes) if keepdims else result


def moments(source: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """What a norm needs: the mean, the source less that mean, and the variance. All keep `axes`.

    For 16-bit floats they are float32.
    """
    source = widen(source)
    centre = mean(source, axes, keepdims=True)
    centred = elementwise(Op.SUB, source, centre)
    return centre, centred, mean(elementwise(Op.MUL, centred, centred), axes, keepdims=True)


def variance(source: Value, axes: Sequence[int], *, keepdims: bool = False, ddof: int = 0) -> Value:
    """The variance of floats: in two cheap passes, or in one if a row would leave the cache."""
    if source.dtype.kind == "c":
        parts = real(source), imag(source)
        return elementwise(
            Op.ADD, *(variance(p, axes, keepdims=keepdims, ddof=ddof) for p in parts)
        )
    dtype, source = source.dtype, widen(source)
    axes = normalise_axes(axes, len(source.shape))
    length = product(source.shape[axis] for axis in axes)
    beside = product(source.shape[max(axes, default=0) + 1 :])
    together = min(beside, _NEIGHBOURS) if isinstance(beside, int) else 1
    if isinstance(length, int) and length * together > _CACHED_ROW:
        reducer = Welford(ddof, DType.INT32 if length + abs(ddof) < 2**31 else DType.INT64)
        # A running mean stalls once its steps fall below its last bit, so measure from the row's
        # first element. Halves cannot overflow in the difference.
        half = elementwise(Op.MUL, source, 0.5)
        first = view(
            source, source.shape, lambda at: [0 if k in axes else i for k, i in enumerate(at)]
        )
        shifted = elementwise(Op.FMA, first, -0.5, half)
        result = elementwise(Op.MUL, reduce(reducer, shifted, axes).node.output(1), 4)
    else:
        centred = elementwise(Op.SUB, source, mean(source, axes, keepdims=True))
        total = reduce(Fold(Op.ADD), elementwise(Op.MUL, centred, centred), axes)
        freedom = size_value(maximum(length - ddof, 0))
        result = elementwise(Op.DIV, total, cast(freedom, source.dtype))
    result = cast(result, dtype)
    return expand_dims(result, axes) if keepdims else result
