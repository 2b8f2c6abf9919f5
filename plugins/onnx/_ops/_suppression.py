"""ONNX's NonMaxSuppression: sort the boxes by score, and test each against those kept so far."""

import functools
import operator

from treadle import InputError, ops
from treadle.ir import (
    Assign,
    Buffer,
    DType,
    Expr,
    Gather,
    Index,
    KernelBuilder,
    KernelCall,
    Let,
    Literal,
    LoopKind,
    Op,
    Temp,
    Value,
    apply,
    ceil_div,
    expect_equal,
)
from treadle.ops import add, elementwise, less, multiply, subtract
from treadle.plugins.onnx._node import OnnxNode

_LANES = 8  # kept boxes that are tested at once


def non_max_suppression(node: OnnxNode) -> Value:
    boxes, scores = ops.widen(node[0]), ops.widen(node[1])
    problem = "it takes boxes of shape (batch, n, 4) and scores of shape (batch, classes, n)"
    if len(boxes.shape) != 3 or len(scores.shape) != 3:
        raise InputError(problem)
    batch, classes, count = scores.shape
    if not all(
        expect_equal(*pair, problem) for pair in zip(boxes.shape, (batch, count, 4), strict=True)
    ):
        raise InputError(problem)
    if scores.type.size == 0:
        return ops.broadcast_to(ops.size_value(0), [0, 3])

    def scalar(position: int, dtype: DType) -> Value:
        return ops.cast(ops.reshape(node.optional(position) or ops.constant(0), []), dtype)

    def pass_threshold(scores: Value) -> Value:
        if node.optional(4):
            return less(scalar(4, scores.dtype), scores)
        return ops.broadcast_to(ops.constant(True), scores.shape)

    # A detector has few boxes that pass. A reduction drops those that pass for no class, which is
    # much cheaper than listing all pairs.
    (hopeful,) = ops.nonzero(ops.reduce(ops.Fold(Op.OR), pass_threshold(scores), [0, 1]))
    boxes = Gather(ops.broadcast_to(boxes, [batch, count, 4]), hopeful, 1).output()
    scores, (count,) = Gather(scores, hopeful, 2).output(), hopeful.shape
    passes = pass_threshold(scores)
    # A group is one class of one image.
    offsets = ops.compress(ops.reshape(ops.arange(scores.type.size), scores.shape), passes)
    bounds = ops.search_sorted(
        offsets, multiply(ops.arange(batch * classes + 1), ops.size_value(count))
    )
    offsets = _best_first(offsets, ops.reshape(scores, [scores.type.size]), count)
    lengths = subtract(*(ops.pad(bounds, [widths]) for widths in ((-1, 0), (0, -1))))
    longest = ops.reduce(ops.Fold(Op.MAX), ops.pad(lengths, [(0, 1)]), [0])
    most = ops.clip(scalar(2, DType.INT64), 0, longest)
    by_centres = bool(node.attribute("center_point_box", 0))
    operands = offsets, bounds, most, boxes, scalar(3, boxes.dtype)
    kept = _suppress(operands, classes, ops.run_time_size(most, "most"), by_centres=by_centres)
    images, labels, slots = ops.nonzero(kept)
    places = subtract(ops.take_points(kept, [images, labels, slots]), 1)
    return ops.stack([images, labels, Gather(hopeful, places, 0).output()], 1)


def _best_first(offsets: Value, scores: Value, count: Index) -> Value:
    """The offsets of scores by group, and within a group by falling score and then by place."""
    groups = elementwise(Op.FLOOR_DIV, offsets, ops.size_value(count))
    keys = elementwise(Op.NOT, ops.sort_keys(Gather(scores, offsets, 0).output()))
    if keys.dtype.itemsize == 8:  # the place in a sort is a shorter key
        keys = ops.sort(ops.sort(keys)[1])[1]
    high, low = (ops.cast(part, DType.UINT64) for part in (groups, keys))
    return Gather(offsets, ops.sort(add(elementwise(Op.SHL, high, 32), low))[1], 0).output()


def _corners(box: list[Expr], *, by_centres: bool) -> list[Expr]:
    """The two coordinates of the low corner, and then those of the high one."""
    pairs = list(zip(box[:2], box[2:], strict=True))
    if by_centres:
        return [centre + side * half for half in (-0.5, 0.5) for centre, side in pairs]
    return [apply(op, *pair) for op in (Op.MIN, Op.MAX) for pair in pairs]


def _area(box: list[Expr]) -> Expr:
    return apply(Op.MAX, box[2] - box[0], 0) * apply(Op.MAX, box[3] - box[1], 0)


def _overlaps(builder: KernelBuilder, a: list[Expr], b: list[Expr], threshold: Expr) -> Expr:
    """Whether the intersection over union of two boxes is above the threshold."""
    common = [apply(Op.MAX if k < 2 else Op.MIN, a[k], b[k]) for k in range(4)]
    shared = builder.let(_area(common))
    return (shared > 0) & (shared / (_area(a) + _area(b) - shared) > threshold)


def _suppress(
    operands: tuple[Value, ...], classes: Index, room: Index, *, by_centres: bool
) -> Value:
    """For each image and class, one more than the number of each box that stays, and then zeros."""
    builder = KernelBuilder("suppress")
    sources = tuple(Buffer(value.dtype, value.shape) for value in operands)
    offsets, bounds, limit, boxes, threshold = sources
    (batch, count, _), vectors = boxes.shape, ceil_div(room, _LANES)
    kept = builder.output(DType.INT64, [batch, classes, room])
    # A box of zeros overlaps nothing, so the free lanes of the last vector need no mask.
    table = builder.output(boxes.dtype, [batch, classes, vectors, 4, _LANES])
    hits = builder.private(DType.INT32, [_LANES], "hits")
    image, label = builder.group(batch), builder.group(classes)
    start, end = (builder.load(bounds[image * classes + label + k,]) for k in (0, 1))
    most, above = builder.load(limit[()]), builder.load(threshold[()])
    place, used, goes_on = Temp(DType.INT64), Temp(DType.INT64), Temp(DType.BOOL)
    builder.emit(Let(place, start), Let(used, Literal(0, DType.INT64)))
    builder.emit(Let(goes_on, (place < end) & (used < most)))
    with builder.loop_while(goes_on):
        offset = builder.load(offsets[builder.index(place, offsets.shape[0]),])
        number = builder.index(offset - (image * classes + label) * count, count)
        given = [builder.load(boxes[image, number, k]) for k in range(4)]
        box = [builder.let(side) for side in _corners(given, by_centres=by_centres)]
        slot = builder.index(used, room)
        with builder.loop(_LANES, LoopKind.VECTOR) as lane:
            builder.store(hits[lane,], 0)
        with (
            builder.loop(vectors, stop=ceil_div(slot, _LANES)) as vector,
            builder.loop(_LANES, LoopKind.VECTOR) as lane,
        ):
            other = [builder.load(table[image, label, vector, k, lane]) for k in range(4)]
            hit = _overlaps(builder, other, box, above).cast(DType.INT32)
            builder.store(hits[lane,], builder.load(hits[lane,]) | hit)
        total = functools.reduce(operator.or_, (builder.load(hits[k,]) for k in range(_LANES)))
        with builder.when(apply(Op.EQ, total, 0)):
            for k, side in enumerate(box):
                builder.store(table[image, label, slot // _LANES, k, slot % _LANES], side)
            builder.store(kept[image, label, slot], number + 1)
            builder.emit(Assign(used, used + 1))
        builder.emit(Assign(place, place + 1), Assign(goes_on, (place < end) & (used < most)))
    return KernelCall(builder.finish(), sources, (kept, table), operands).output(0)
