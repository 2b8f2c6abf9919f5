"""Build reductions and scans."""

from collections.abc import Sequence

from treadle.ir import DType, Op, Reduce, Reducer, Scan, Value, maximum, product
from treadle.ops._elementwise import cast, elementwise, size_value
from treadle.ops._reducers import Fold, Welford
from treadle.ops._views import expand_dims, normalise_axes, normalise_axis

_CACHED_ROW = 1 << 16  # elements; a row this long is still in cache for a second pass


def reduce(reducer: Reducer, source: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    """The first output of a reduction over any set of axes."""
    reduced = tuple(sorted(normalise_axes(axes, len(source.shape))))
    result = Reduce(reducer, (source,), reduced).output()
    return expand_dims(result, reduced) if keepdims else result


def scan(reducer: Reducer, source: Value, axis: int) -> Value:
    """The first output of a scan."""
    return Scan(reducer, (source,), normalise_axis(axis, len(source.shape))).output()


def mean(source: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
    """The sum of floats over their count."""
    total = reduce(Fold(Op.ADD), source, axes)
    count = size_value(product(source.shape[axis] for axis in axes))
    result = elementwise(Op.DIV, total, cast(count, source.dtype))
    return expand_dims(result, axes) if keepdims else result


def variance(source: Value, axes: Sequence[int], keepdims: bool = False, ddof: int = 0) -> Value:
    """The variance of floats: in two cheap passes, or in one if a row would leave the cache."""
    length = product(source.shape[axis] for axis in normalise_axes(axes, len(source.shape)))
    if isinstance(length, int) and length > _CACHED_ROW:
        reducer = Welford(ddof, DType.INT32 if length + abs(ddof) < 2**31 else DType.INT64)
        result = reduce(reducer, source, axes).node.output(1)
    else:
        centred = elementwise(Op.SUB, source, mean(source, axes, keepdims=True))
        total = reduce(Fold(Op.ADD), elementwise(Op.MUL, centred, centred), axes)
        freedom = size_value(maximum(length - ddof, 0))
        result = elementwise(Op.DIV, total, cast(freedom, source.dtype))
    return expand_dims(result, axes) if keepdims else result
