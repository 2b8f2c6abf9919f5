"""Seeded random graphs. A step builds on a float value, and raises if that does not suit it."""

import functools
import math
from collections.abc import Callable, Sequence

from treadle import InputError, IRError, ops
from treadle.ir import DType, Graph, Index, Op, Value
from treadle.ops import Fold, elementwise
from treadle.testing._draft import Draft
from treadle.testing._sample import Sample

_HALVES = (DType.FLOAT16, DType.BFLOAT16)
_INTEGERS = tuple(dtype for dtype in DType if dtype.kind in "iu")


def random_graph(seed: int) -> Sample:
    """A small graph with its inputs, the same in every process.

    It is well conditioned: reordering its sums or contracting its products keeps every output
    within the default tolerance.
    """
    d = Draft(seed)
    rank = d.random.choice((2, 3, 4, 4) if d.is_square else (0, 1, 2, 2, 2, 3, 3, 4))
    shape: list[Index] = [d.extent() for _ in range(rank)]
    for size in d.sizes if shape else ():
        shape[d.random.choice((0, 0, -1))] = size
    while d.count(shape) > 2000:
        shape[d.random.randrange(len(shape))] = d.extent(5)
    pool = [d.input(shape, DType.FLOAT64 if d.chance(0.15) else DType.FLOAT32)]
    made: list[Value] = []
    length = d.random.randint(3, 8)
    while len(made) < length:
        x = pool[-1] if d.chance(0.7) else d.random.choice(pool)
        step = d.random.choice(_STEPS)
        try:
            built = _binary(d, x, pool) if step is _binary else step(d, x)
            taken = d.takes(results := [built] if isinstance(built, Value) else built)
        except (InputError, IRError):
            continue
        if taken:
            made += results
            pool += [v for v in results if v.dtype in (DType.FLOAT32, DType.FLOAT64)]
    read = {value for node in Graph((), tuple(made)).nodes for value in node.inputs}
    return d.finish([value for value in made if value not in read or d.chance(0.1)])


def _axis(d: Draft, x: Value) -> int:
    if not x.shape:
        raise InputError("it has no axis")
    return d.random.randrange(len(x.shape))


def _axes(d: Draft, x: Value) -> tuple[int, ...]:
    if x.shape and d.chance(0.5):
        return (len(x.shape) - 1,)
    return tuple(sorted({_axis(d, x) for _ in range(d.random.randint(1, 3))}))


def _exact(d: Draft, x: Value) -> Value:
    return x if x in d.exact else d.input(x.shape, x.dtype)


def _partner(d: Draft, x: Value) -> Value:
    """A new input that broadcasts against `x`, of any lower rank."""
    shape = [1 if d.chance(0.35) else e for e in x.shape[d.random.randint(0, len(x.shape)) :]]
    return d.input(shape, x.dtype, fixed=d.chance(0.5))


def _weights(d: Draft, shape: Sequence[Index], dtype: DType, depth: Index) -> Value:
    return d.input(shape, dtype, fixed=d.chance(0.7), scale=d.count([depth]) ** -0.5)


def _positive(x: Value) -> Value:
    return elementwise(Op.ADD, elementwise(Op.MUL, x, x), 1)


def _unary(d: Draft, x: Value) -> Value:
    op = d.random.choice((Op.EXP, Op.TANH, Op.ERF, Op.SIN, Op.NEG, Op.ABS, Op.LOG, Op.SQRT))
    return elementwise(op, _positive(x) if op in (Op.LOG, Op.SQRT) else x)


def _binary(d: Draft, x: Value, pool: Sequence[Value] = ()) -> Value:
    op = d.random.choice((Op.ADD, Op.ADD, Op.SUB, Op.SUB, Op.MUL, Op.DIV, Op.MAX, Op.MIN))
    constant = ops.constant(d.random.choice((0, 1, -1, 2, 0.5, -1.75)), x.dtype)
    other = d.random.choice([_partner(d, x), _partner(d, x), constant, *pool[-3:-1]])
    left, right = d.random.sample([x, ops.cast(other, x.dtype)], 2)
    return elementwise(op, left, _positive(right) if op is Op.DIV else right)


def _select(d: Draft, x: Value) -> Value | list[Value]:
    test = elementwise(d.random.choice((Op.LT, Op.LE)), _exact(d, x), _partner(d, x))
    chosen = elementwise(Op.SELECT, test, x, _partner(d, x))
    return [test, chosen] if d.chance(0.3) else chosen


def _integers(d: Draft, x: Value) -> list[Value]:
    dtype = d.random.choice(_INTEGERS)
    a, b = (d.input(shape, dtype, scale=100) for shape in (x.shape, x.shape[-1:]))
    for _ in range(2):
        op = d.random.choice((Op.ADD, Op.SUB, Op.MUL, Op.FLOOR_DIV, Op.FLOOR_MOD, Op.XOR, Op.MAX))
        a = elementwise(op, a, b)
    mixed = elementwise(Op.ADD, x, ops.cast(elementwise(Op.AND, a, 3), x.dtype))
    return [ops.reduce(Fold(Op.ADD), a, _axes(d, a)) if d.chance(0.5) else a, mixed]


def _convert(d: Draft, x: Value) -> Value:
    if d.chance(0.3):
        return ops.cast(x, DType.FLOAT32 if x.dtype is DType.FLOAT64 else DType.FLOAT64)
    narrow = ops.cast(_exact(d, x), d.random.choice((*_HALVES, DType.INT32)))
    return elementwise(Op.ADD, ops.cast(narrow, x.dtype), x)


def _halves(d: Draft, x: Value) -> Value:
    """A result that may round either way, so nothing builds on it."""
    x = ops.cast(_exact(d, x), d.random.choice(_HALVES))
    if d.chance(0.6):
        return _product(d, x)
    return ops.mean(x, _axes(d, x)) if d.chance(0.5) else elementwise(Op.MUL, x, _partner(d, x))


def _transpose(d: Draft, x: Value) -> Value:
    return ops.transpose(x, d.random.sample(range(len(x.shape)), len(x.shape)))


def _reshape(d: Draft, x: Value) -> Value:
    k, shape = _axis(d, x), x.shape
    shapes = [(*shape[:k], math.prod(shape[k : k + 2]), *shape[k + 2 :]), shape[::-1]]
    if len(shape) < 5:
        shapes.append((*shape[:k], 1, *shape[k:]))
        if isinstance(shape[k], int) and shape[k] % 2 == 0:
            shapes.append((*shape[:k], 2, shape[k] // 2, *shape[k + 1 :]))
    return ops.reshape(x, d.random.choice(shapes))


def _slice(d: Draft, x: Value) -> Value:
    start, step = d.random.choice((None, 1, -2)), d.random.choice((1, 2, -1))
    if not isinstance(x.shape[axis := _axis(d, x)], int):
        start = None  # later ops could not tell that the extent is never negative
    return ops.slice_axis(x, axis, start, None, step)


def _pad(d: Draft, x: Value) -> Value:
    axes = _axes(d, x)
    widths = [(d.random.randint(0, 2), 1) if k in axes else (0, 0) for k in range(len(x.shape))]
    return ops.pad(x, widths, d.random.choice(("constant", "constant", "edge")))


def _concatenate(d: Draft, x: Value) -> Value:
    return ops.concatenate(d.random.sample([x, _unary(d, x)], 2), _axis(d, x))


def _index(d: Draft, x: Value) -> Value:
    """Gather or scatter rows, some of them repeated and some counted from the end."""
    _axis(d, x)
    dtype = d.random.choice((DType.INT32, DType.INT64))
    rows = d.input([d.extent(8)], dtype, scale=d.count(x.shape[:1]))
    if d.chance(0.6):
        return ops.take_points(x, [rows])
    updates = d.input(rows.shape + x.shape[1:], x.dtype)
    return ops.put_points(x, [rows], updates, d.random.choice((None, Op.ADD)))


def _reduce(d: Draft, x: Value) -> Value | list[Value]:
    axes, keep = _axes(d, x), d.chance(0.5)
    folds = [ops.reduce(Fold(op), x, axes, keepdims=keep) for op in (Op.ADD, Op.MAX, Op.MIN)]
    others = [ops.mean(x, axes, keepdims=keep), ops.reduce(ops.LogSumExp(), x, axes, keepdims=keep)]
    place = ops.reduce(ops.ArgExtreme(Op.MAX), _exact(d, x), axes[:1], keepdims=keep)
    return d.random.sample([*folds, *others, place], d.random.choice((1, 1, 2)))


def _normalise(d: Draft, x: Value) -> Value:
    axes = _axes(d, x)
    match d.random.randrange(4):
        case 0:
            return ops.Softmax(x, axes).output()
        case 1:
            return ops.Standardise(x, ops.constant(0.01, x.dtype), axes).output()
        case 2:
            return elementwise(Op.SUB, x, ops.mean(x, axes, keepdims=True))
    return elementwise(Op.DIV, x, elementwise(Op.ADD, ops.variance(x, axes, keepdims=True), 1))


def _scan(d: Draft, x: Value) -> Value:
    return ops.scan(Fold(d.random.choice((Op.ADD, Op.MAX))), x, _axis(d, x))


def _product(d: Draft, x: Value) -> Value:
    _axis(d, x)
    batch, depth = x.shape[:-2] if d.chance(0.3) else (), x.shape[-1]
    if d.chance(0.7):
        return ops.matmul(x, _weights(d, (*batch, depth, d.extent()), x.dtype, depth))
    return ops.matmul(x, _swapped(_weights(d, (*batch, d.extent(), depth), x.dtype, depth)))


def _swapped(x: Value) -> Value:
    return ops.transpose(x, [*range(len(x.shape) - 2), -1, -2])


def _siblings(d: Draft, x: Value) -> list[Value]:
    return [_product(d, x) for _ in range(d.random.randint(2, 3))]


def _attention(d: Draft, x: Value) -> Value:
    if len(x.shape) < 2:
        raise InputError("it has no rows")
    shape = (*x.shape[:-2], d.extent(), x.shape[-1])
    keys, values = d.input(shape, x.dtype), d.input(shape, x.dtype)
    scores = elementwise(Op.MUL, ops.matmul(x, _swapped(keys)), d.count(shape[-1:]) ** -0.5)
    return ops.matmul(ops.Softmax(scores, (len(shape) - 1,)).output(), values)


def _windows(d: Draft, x: Value) -> list[ops.Window]:
    if len(x.shape) not in (3, 4):
        raise InputError("it is no image")
    size, stride = d.random.choice((1, 2, 3, 3)), d.random.choice((1, 1, 2))
    return [ops.Window(size, stride, 1, size // 2, size // 2)] * (len(x.shape) - 2)


def _convolve(d: Draft, x: Value) -> Value:
    """A convolution, and then scales and shifts of its features, as a batch norm leaves."""
    windows, channels = _windows(d, x), d.count(x.shape[1:2])
    groups, features = (channels, channels) if d.chance(0.25) else (1, d.extent(17))
    shape = (features, channels // groups, *(window.size for window in windows))
    y = ops.convolve(x, _weights(d, shape, x.dtype, math.prod(shape[1:])), windows, groups)
    for op in d.random.sample((Op.MUL, Op.ADD), d.random.randint(0, 2)):
        y = elementwise(op, y, d.input((features, *[1] * len(windows)), x.dtype, fixed=True))
    return y


def _pool(d: Draft, x: Value) -> Value:
    patches = ops.slide(x, windows := _windows(d, x), 2)
    fold = functools.partial(ops.reduce, Fold(Op.MAX)) if d.chance(0.5) else ops.mean
    return fold(patches, range(-len(windows), 0))


_STEPS: tuple[Callable[[Draft, Value], Value | list[Value]], ...] = (
    *(_unary, _unary, _binary, _binary, _binary, _binary, _select, _integers, _convert, _halves),
    *(_transpose, _reshape, _slice, _pad, _concatenate, _index),
    *(_reduce, _reduce, _normalise, _normalise, _scan),
    *(_product, _siblings, _attention, _convolve, _convolve, _convolve, _pool),
)
