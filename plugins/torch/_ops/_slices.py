"""Where a slice or a position lies on an axis, by ATen's rules."""

from collections.abc import Sequence

from treadle.ir import Index, ceil_div, holds, is_less, is_run_time, maximum, minimum

_NO_END = 2**62  # torch writes an open slice as one that ends at the greatest int64


def not_below(index: Index, low: Index) -> Index:
    """The greater of the two. A guard keeps the maximum out of shapes, where one can."""
    if not is_run_time(index - low):
        return low if is_less(index, low) else index
    return index if holds(index - low) else low if holds(low - index) else maximum(index, low)


def from_front(position: Index, extent: Index) -> Index:
    """A position of which a negative one counts from the end. It may be out of range."""
    if not is_run_time(position):
        return position + extent if is_less(position, 0) else position
    return position if holds(position) else position + extent * minimum(maximum(-position, 0), 1)


def slice_bounds(
    extent: Index, start: Index | None, end: Index | None, step: int
) -> tuple[Index, Index]:
    """The first place and the length of a slice."""

    def clamped(bound: Index, low: Index) -> Index:
        return -not_below(-not_below(from_front(bound, extent), low), -extent)

    first = clamped(start or 0, 0)
    is_open = end is None or (isinstance(end, int) and end >= _NO_END)
    last = extent if end is None or is_open else clamped(end, first)
    return first, ceil_div(last - first, step)


def replaced(items: Sequence[Index], axis: int, item: Index) -> list[Index]:
    return [item if k == axis % len(items) else other for k, other in enumerate(items)]
