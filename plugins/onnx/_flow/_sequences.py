"""ONNX's ops on sequences and optionals of tensors."""

import itertools
from collections.abc import Callable, Sequence

from treadle import InputError, ModelError, ops
from treadle.ir import (
    Gather,
    Index,
    Op,
    Value,
    at_least,
    at_most,
    ceil_div,
    expect_equal,
    holds,
    is_run_time,
    maximum,
    minimum,
    require,
    specialise,
)
from treadle.plugins.onnx._flow._containers import (
    Absent,
    AnySequence,
    Datum,
    Listed,
    Maybe,
    packed,
)
from treadle.plugins.onnx._flow._node import FlowConverter, FlowNode, as_tensor
from treadle.plugins.onnx._flow._packed import Packed, corner, vector_of
from treadle.plugins.onnx._flow._regions import choose, failing, repeat

_MOST_LISTED = 32  # pieces of an even split. More stay one array, so that the graph stays small.
_BAD_LENGTHS = "the lengths of a split are negative, or do not add up to their axis"


def _empty(node: FlowNode) -> Datum:
    node.plain.attribute("dtype", None)  # its first item will say
    return Listed()


def _construct(node: FlowNode) -> Datum:
    return _listed([node.tensor(position) for position in range(len(node.inputs))])


def _listed(items: Sequence[Value]) -> Listed:
    if len(dtypes := {str(item.dtype) for item in items}) > 1:
        raise InputError(f"a sequence cannot hold both {' and '.join(sorted(dtypes))}")
    return Listed(tuple(items))


def _place(node: FlowNode, position: int, default: Index, last: Index) -> Index:
    """An input that is a position in the first one, counted from the front, and at most `last`."""
    sequence, given = node.sequence(0), default
    if node.has(position):
        value = ops.reshape(node.tensor(position), [])
        # A list keeps the shapes of its items, which is worth a guard.
        found = node.guarded(value) if isinstance(sequence, Listed) else None
        given = node.folder.extents(value)[0] if found is None else int(found)
        if not holds(given):
            given += sequence.count * (1 if holds(-1 - given) else minimum(maximum(-given, 0), 1))
    message = "a position is out of range for its sequence"
    require((*at_least(given, 0), *at_most(given, last)), message, error=IndexError)
    if last == -1:
        raise InputError(message)
    return given


def _at(node: FlowNode) -> Datum:
    sequence, _ = node.sequence(0), node[1]
    place = _place(node, 1, 0, sequence.count - 1)
    if isinstance(sequence, Listed) and isinstance(place, int):
        return sequence.items[place]
    return packed(sequence).item(place)


def _inserted(sequence: AnySequence, place: Index, item: Value) -> AnySequence:
    if isinstance(sequence, Listed) and isinstance(place, int):
        return _listed([*sequence.items[:place], item, *sequence.items[place:]])
    return packed(sequence, Listed((item,))).inserted(place, item)


def _insert(node: FlowNode) -> Datum:
    sequence = node.sequence(0)
    return _inserted(sequence, _place(node, 2, sequence.count, sequence.count), node.tensor(1))


def _erase(node: FlowNode) -> Datum:
    sequence = node.sequence(0)
    place = _place(node, 1, sequence.count - 1, sequence.count - 1)
    if isinstance(sequence, Listed) and isinstance(place, int):
        return Listed(sequence.items[:place] + sequence.items[place + 1 :])
    return packed(sequence).erased(place)


def _split(node: FlowNode) -> Datum:
    source, keeps_axis = node.tensor(0), node.plain.attribute("keepdims", 1)
    axis = ops.normalise_axis(node.plain.attribute("axis", 0), len(source.shape))
    before, extent, after = source.shape[:axis], source.shape[axis], source.shape[axis + 1 :]
    if node.has(1) and len((given := node.tensor(1)).shape) == 1 and _is_too_long_to_list(node):
        return _split_by_vector(source, axis, given, node.folder.repeated_integer(given))
    lengths = node.plain.extents(1) if node.has(1) else [1]
    if not node.has(1) or not node.tensor(1).shape:
        # The standard ignores `keepdims` if a length is given. But torch writes `unbind` with a
        # length of 1, and ONNX Runtime then drops the axis.
        keeps_axis = bool(keeps_axis) or lengths[0] != 1
        return _split_evenly(source, axis, lengths[0], keeps_axis=keeps_axis)
    starts: list[Index] = [0, *itertools.accumulate(lengths)]
    require(tuple(lengths), _BAD_LENGTHS)
    if not expect_equal(starts[-1], extent, _BAD_LENGTHS):
        raise InputError(_BAD_LENGTHS)

    def piece(start: Index, length: Index) -> Value:
        shape = *before, length, *after
        return ops.view(source, shape, lambda at: (*at[:axis], start + at[axis], *at[axis + 1 :]))

    return Listed(tuple(map(piece, starts, lengths)))


def _is_too_long_to_list(node: FlowNode) -> bool:
    """Whether a split's lengths are many, or as many as a size says."""
    (count,) = node.tensor(1).shape
    if node.strategy.prefers_guards and not is_run_time(count):
        return False
    if isinstance(count, int) and count <= _MOST_LISTED:
        return False
    node.strategy.has_regions = True  # a later op may need the list after all
    return True


def _split_by_vector(source: Value, axis: int, lengths: Value, each: int | None) -> AnySequence:
    """Any number of pieces. `each` is their one length, if they are known to have one."""
    (count,), extent, rank = lengths.shape, source.shape[axis], len(source.shape)
    if each is not None and each > 0:
        if not expect_equal(count * each, extent, _BAD_LENGTHS):
            raise InputError(_BAD_LENGTHS)
        shape = *source.shape[:axis], count * each, *source.shape[axis + 1 :]
        return _split_evenly(corner(source, shape), axis, each, keeps_axis=True)
    lengths = ops.checked_positions(lengths, extent + 1, "the length of a split")
    fits = ops.equal(ops.reduce(ops.Fold(Op.ADD), lengths, [0]), ops.size_value(extent))
    lengths = ops.check(lengths, fits, _BAD_LENGTHS)
    longest = ops.reduce(ops.Fold(Op.MAX), ops.concatenate([lengths, vector_of([0])], 0), [0])
    room = ops.run_time_size(longest, "piece", at_most=extent)
    starts = ops.subtract(ops.scan(ops.Fold(Op.ADD), lengths, 0), lengths)
    # A row runs on past its piece, but never past the source.
    places = ops.add(ops.expand_dims(starts, [1]), ops.arange(room))
    places = ops.elementwise(Op.MIN, places, ops.size_value(extent - 1))
    order = [axis, *range(axis), *range(axis + 1, rank + 1)]
    rows = ops.transpose(Gather(source, places, axis).output(), order)
    is_axis = ops.equal(ops.arange(rank), axis)
    extents = ops.where(is_axis, ops.expand_dims(lengths, [1]), vector_of(source.shape))
    return Packed(rows, count, tuple(k == axis for k in range(rank)), extents)


def _split_evenly(source: Value, axis: int, length: Index, *, keeps_axis: bool) -> AnySequence:
    """Pieces of one length, of which the last may be shorter."""
    require(at_least(length, 1), "the length of a split must be positive")
    before, extent, after = source.shape[:axis], source.shape[axis], source.shape[axis + 1 :]
    count, rank = ceil_div(extent, length), len(source.shape)

    def locate(at: Sequence[Index]) -> Sequence[Index]:
        return *at[1 : axis + 1], at[0] * length + at[axis + 1], *at[axis + 2 :]

    is_even, shape = extent % length == 0, [count, *before, length, *after]
    if is_even:
        rows = ops.view(source, shape, locate)
        rows = rows if keeps_axis else ops.squeeze(rows, [axis + 1])
        pieces = Packed(rows, count, (False,) * (len(rows.shape) - 1))
        if isinstance(count, int) and count <= _MOST_LISTED:
            return Listed(tuple(map(pieces.item, range(count))))
        return pieces
    if isinstance(count, int):
        bounds = ((k * length, (k + 1) * length) for k in range(count))
        return Listed(tuple(ops.slice_axis(source, axis, *pair) for pair in bounds))
    rows = ops.view(source, shape, locate, lambda at: at_most(locate(at)[axis], extent - 1))
    whole = Packed(rows, count, (False,) * rank)
    left = ops.expand_dims(ops.arange(count, extent, -length), [1])
    is_axis = ops.equal(ops.arange(rank), axis)
    extents = ops.where(is_axis, ops.elementwise(Op.MIN, left, whole.shapes()), whole.shapes())
    return Packed(rows, count, tuple(k == axis for k in range(rank)), extents)


def _concat(node: FlowNode) -> Datum:
    sequence, axis = node.sequence(0), node.plain.attribute("axis")
    is_new = node.plain.attribute("new_axis", 0)
    require(at_least(sequence.count, 1), "an empty sequence cannot be joined")
    if isinstance(sequence, Listed):
        return (ops.stack if is_new else ops.concatenate)(sequence.items, axis)
    if is_new:
        return sequence.stacked(axis)
    return sequence.concatenated(ops.normalise_axis(axis, len(sequence.ragged)))


def _map(node: FlowNode) -> Sequence[Datum]:
    """Each further input is a sequence of the same length, or a tensor that every call gets."""
    body, count, operands = (
        node.plain.attribute("body"),
        node.sequence(0).count,
        node.from_position(0),
    )
    sequences = [operand for operand in operands if isinstance(operand, AnySequence)]
    uneven = "its sequences differ in length"
    if not all(expect_equal(sequence.count, count, uneven) for sequence in sequences):
        raise InputError(uneven)

    def item(operand: Datum, place: Index) -> Datum:
        if isinstance(operand, Listed) and isinstance(place, int):
            return operand.items[place]
        return packed(operand).item(place) if isinstance(operand, AnySequence) else operand

    def step(place: Index, *so_far: AnySequence) -> tuple[list[AnySequence], list[Value]]:
        results = body.run(*(item(operand, place) for operand in operands))
        if len(results) != len(so_far):
            raise ModelError(f"its body has {len(results)} outputs, and it has {len(so_far)}")
        pairs = zip(so_far, results, strict=True)
        return [_inserted(s, s.count, as_tensor(r, "a result of its body")) for s, r in pairs], []

    made: list[AnySequence] = [Listed()] * node.plain.output_count
    listed = next((sequence for sequence in sequences if isinstance(sequence, Listed)), None)
    if listed is None and (is_run_time(count) or not node.strategy.prefers_guards):
        node.strategy.has_regions = True
        return repeat(step, made, count)
    for place in range(specialise(count) if listed is None else listed.count):
        made, _ = step(place, *made)
    return made


def _optional(node: FlowNode) -> Datum:
    node.plain.attribute("type", None)  # an empty one takes the type of whatever it meets
    return node[0] if node.has(0) else Absent()


def _has_element(node: FlowNode) -> Datum:
    optional = node[0] if node.has(0) else Absent()
    if isinstance(optional, Maybe):
        return optional.is_present
    return ops.constant(not isinstance(optional, Absent))


def _get_element(node: FlowNode) -> Datum:
    optional, message = node[0], "an optional that is read is empty"
    if isinstance(optional, Absent):
        raise InputError(message)
    if isinstance(optional, Maybe):
        content = [optional.content]
        return choose(optional.is_present, lambda: content, lambda like: failing(like, message))[0]
    return optional


def _single(function: Callable[[FlowNode], Datum]) -> FlowConverter:
    return FlowConverter(lambda node: [function(node)])


CONVERTERS = {
    "SequenceEmpty": _single(_empty),
    "SequenceConstruct": _single(_construct),
    "SequenceAt": _single(_at),
    "SequenceInsert": _single(_insert),
    "SequenceErase": _single(_erase),
    "SequenceLength": _single(lambda node: ops.size_value(node.sequence(0).count)),
    "SplitToSequence": _single(_split),
    "ConcatFromSequence": _single(_concat),
    "SequenceMap": FlowConverter(_map),
    "Optional": _single(_optional),
    "OptionalHasElement": _single(_has_element),
    "OptionalGetElement": _single(_get_element),
}
