"""The strides that NumPy's arrays would have, which decide whether a reshape is a view."""

from collections.abc import Sequence

from treadle.ir import Gather, Index, Shape, is_equal, is_less, stride
from treadle.plugins.numpy._tracer._writes import Step


def row_major(shape: Shape) -> list[Index]:
    strides: list[Index] = [1]
    for extent in shape[:0:-1]:
        strides.insert(0, strides[0] * extent)
    return strides[: len(shape)]


def is_contiguous(shape: Shape, strides: Sequence[Index]) -> bool:
    triples = zip(shape, strides, row_major(shape), strict=True)
    return all(is_equal(have, want) or is_less(extent, 2) for extent, have, want in triples)


def stepped(step: Step, strides: list[Index]) -> list[Index]:
    if isinstance(step, Gather):
        return strides[: step.axis] + strides[step.axis + 1 :]
    moves = [[stride(index, axis) for index in step.indices] for axis in step.axes]
    if all(None not in move for move in moves):
        return [sum((m or 0) * s for m, s in zip(move, strides, strict=True)) for move in moves]
    found = reshaped(step.source.shape, strides, step.types[0].shape)
    assert found is not None, "a reshape that may be a copy is marked so"
    return found


def reshaped(shape: Shape, strides: Sequence[Index], target: Shape) -> list[Index] | None:
    """The strides of a reshape, or None if it merges axes that are not evenly spaced."""
    if any(is_equal(extent, 0) for extent in shape):
        return row_major(target)
    runs: list[tuple[Index, Index]] = []  # lengths and strides, innermost first
    for extent, spacing in zip(shape[::-1], strides[::-1], strict=True):
        if runs and is_equal(runs[-1][0] * runs[-1][1], spacing):
            runs[-1] = runs[-1][0] * extent, runs[-1][1]
        elif not is_equal(extent, 1):
            runs.append((extent, spacing))
    found: list[Index] = []
    used: Index = 1
    for extent in target[::-1]:
        length, spacing = runs[0] if runs else (1, 1)
        found.insert(0, spacing * used)
        if is_equal(used := used * extent, length):
            runs, used = runs[1:], 1
        elif is_less(length, used):
            return None
    return found
