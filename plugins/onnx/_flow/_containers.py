"""What a name in an ONNX graph can stand for: a tensor, a sequence of them, or an optional.

A sequence is `Listed` for as long as its length is known while compiling, and then costs nothing.
An optional that is known to be there is simply its content. Where two paths meet, after an `If` or
at the top of a `Loop`, both sides are `widened` to one structure, whose tensors a region carries.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Value, is_equal, is_run_time
from treadle.plugins.onnx._flow._packed import Packed, Pattern, zeros


@attrs.frozen(eq=False)
class Listed:
    """A sequence whose items are each a value of the graph."""

    items: tuple[Value, ...] = ()

    @property
    def count(self) -> int:
        return len(self.items)


@attrs.frozen
class Absent:
    """An optional that is known to be empty."""


@attrs.frozen(eq=False)
class Maybe:
    """An optional that holds `content` if a bool scalar is true. Otherwise that is a blank."""

    is_present: Value
    content: "Content"


AnySequence: TypeAlias = Listed | Packed
Content: TypeAlias = Value | AnySequence
Datum: TypeAlias = Content | Absent | Maybe


def describe(datum: Datum) -> str:
    if isinstance(datum, Value):
        return str(datum.type)
    return "a sequence" if isinstance(datum, AnySequence) else "an optional"


def packed(sequence: AnySequence, other: AnySequence | None = None) -> Packed:
    """The sequence, with room for the items of another too. One of them must have an item.

    A run-time extent is shared only if both sides have it, since `other` may come from a body whose
    sizes are unknown here, and `sequence` may be about to leave one.
    """
    sides = [_patterns(sequence), _patterns(sequence if other is None else other)]
    (dtype, first), *rest = [*sides[0], *sides[1]]
    for own, pattern in rest:
        if own is not dtype or len(pattern) != len(first):
            raise UnsupportedError(
                "a sequence whose length or index is decided as the program runs needs items of one"
                f" dtype and rank, not {dtype} and {own} of ranks {len(first)} and {len(pattern)}"
            )
    columns = zip(first, *(pattern for _, pattern in rest), strict=True)
    shared = [_shared(column, keeps_run_time=all(sides)) for column in columns]
    if isinstance(sequence, Packed):
        return sequence.loosened(shared)
    return Packed.of(sequence.items, dtype, shared)


def _patterns(sequence: AnySequence) -> list[tuple[DType, Pattern]]:
    if isinstance(sequence, Packed):
        return [(sequence.rows.dtype, sequence.pattern)]
    return [(item.dtype, item.shape) for item in sequence.items]


def _shared(column: Sequence[Index | None], *, keeps_run_time: bool) -> Index | None:
    extents = [extent for extent in column if extent is not None]
    if len(extents) < len(column):
        return None
    if any(map(is_run_time, extents)):
        return extents[0] if keeps_run_time and len(set(extents)) == 1 else None
    return extents[0] if all(is_equal(extents[0], extent) for extent in extents) else None


def widened(datum: Datum, other: Datum) -> Datum:
    """The datum, in a structure that could hold `other` too. No value of `other` is used."""
    if not isinstance(datum, Absent | Maybe) and not isinstance(other, Absent | Maybe):
        return _widened_content(datum, other)
    own, theirs = (side.content if isinstance(side, Maybe) else side for side in (datum, other))
    if isinstance(own, Absent):
        if isinstance(theirs, Absent):
            return own
        return Maybe(ops.constant(False), _blank_content(theirs))
    is_present = datum.is_present if isinstance(datum, Maybe) else ops.constant(True)
    like = _blank_content(own) if isinstance(theirs, Absent) else theirs
    return Maybe(is_present, _widened_content(own, like))


def _widened_content(content: Content, other: Content) -> Content:
    if isinstance(content, Value) or isinstance(other, Value):
        if structure(content) != structure(other):
            raise UnsupportedError(
                f"a value is {describe(content)} on one path and {describe(other)} on another,"
                " which differ in dtype or rank"
            )
        return content
    if isinstance(content, Listed) and isinstance(other, Listed) and content.count == other.count:
        for pair in zip(content.items, other.items, strict=True):
            _widened_content(*pair)
        return content
    return packed(content, other)


def blank(like: Datum) -> Datum:
    """A stand-in of the same structure, for a path on which nothing will read it."""
    if isinstance(like, Maybe):
        return Maybe(ops.constant(False), _blank_content(like.content))
    return like if isinstance(like, Absent) else _blank_content(like)


def _blank_content(like: Content) -> Content:
    if isinstance(like, Packed):
        return packed(Listed(), like)
    if isinstance(like, Listed):
        return Listed(tuple(map(_blank_tensor, like.items)))
    return _blank_tensor(like)


def _blank_tensor(like: Value) -> Value:
    return zeros(like.dtype, [0 if is_run_time(extent) else extent for extent in like.shape])


def structure(datum: Datum) -> Hashable:
    """Two data of equal structure can meet in a region."""
    match datum:
        case Value():
            return datum.dtype, len(datum.shape)
        case Listed(items):
            return Listed, *map(structure, items)
        case Packed():
            return Packed, datum.rows.dtype, datum.ragged
        case Maybe(_, content):
            return Maybe, structure(content)
    return datum


def tensors_of(data: Iterable[Datum]) -> Iterator[Value]:
    """What a region must carry. A count travels as the extent of an empty array."""
    for datum in data:
        match datum:
            case Value():
                yield datum
            case Listed(items):
                yield from items
            case Packed(rows, count, _, extents):
                yield from (rows, zeros(DType.BOOL, [count, 0]))
                if extents:
                    yield extents
            case Maybe(is_present, content):
                yield from tensors_of([is_present, content])


def rebuilt(like: Datum, tensors: Iterator[Value]) -> Datum:
    """The inverse of `tensors_of`, for one datum."""
    if isinstance(like, Maybe):
        return Maybe(next(tensors), _rebuilt_content(like.content, tensors))
    return like if isinstance(like, Absent) else _rebuilt_content(like, tensors)


def _rebuilt_content(like: Content, tensors: Iterator[Value]) -> Content:
    if isinstance(like, Listed):
        return Listed(tuple(next(tensors) for _ in like.items))
    if isinstance(like, Packed):
        rows, count = next(tensors), next(tensors).shape[0]
        return Packed(rows, count, like.ragged, like.extents and next(tensors))
    return next(tensors)
