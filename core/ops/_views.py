"""Ops that move elements without computing: all of them are views."""

from collections.abc import Callable, Sequence

from treadle._errors import InputError, IRError
from treadle.ir import (
    Index,
    Least,
    Mask,
    Shape,
    Value,
    Var,
    View,
    axes_of,
    ceil_div,
    expect_at_most,
    expect_equal,
    format_index,
    format_shape,
    is_equal,
    is_run_time,
    maximum,
    minimum,
    product,
    require,
    simplify_mask,
    substitute,
)
from treadle.ir._indices._addressing import reindex
from treadle.ir._indices._sizes import (
    clamp_to,
    example_shape,
    is_negative,
    passes_the_end,
)
from treadle.ops._sizes import broadcast_extent, broadcast_step, one_if_negative, shortened

# Numbers beyond these are clamped to their axis. A step is multiplied by a variable, by the stride
# of its axis and by the steps of further slices, so it has less room than an offset.
VAST_STEP, VAST_OFFSET = 2**15, 2**32


def describe_shape(shape: Sequence[Index]) -> str:
    """A shape for a message, with the values that its sizes have in the call being traced."""
    try:
        return format_shape([e if is_run_time(e) else example_shape((e,))[0] for e in shape])
    except IRError:  # a size that no trace made has no value, so it goes by its label
        return format_shape(shape)


def describe_extent(extent: Index) -> str:
    """One extent for a message, as `describe_shape` gives it."""
    return format_index(extent if is_run_time(extent) else example_shape((extent,))[0])


def view(
    source: Value,
    shape: Sequence[Index],
    locate: Callable[[tuple[Var, ...]], Sequence[Index]],
    mask: Callable[[tuple[Var, ...]], Mask] = lambda _: (),
) -> Value:
    """`out[axes] = source[locate(axes)]` where `mask(axes)` holds, and zero elsewhere."""
    axes = axes_of(shape)
    indices = tuple(substitute(index, {}) for index in locate(axes))
    node = View(source, axes, indices, simplify_mask(mask(axes)))
    return source if source.shape == tuple(shape) and node.is_reshape else node.output()


def normalise_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for an array of rank {rank}")
    return axis % rank


def normalise_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given."""
    result = tuple(normalise_axis(axis, rank) for axis in axes)
    if len(set(result)) != len(result):
        raise InputError(f"an axis is repeated in {tuple(axes)}")
    return result


def reshape(source: Value, shape: Sequence[Index]) -> Value:
    """The same elements in another shape. One extent may be -1."""
    target = list(shape)
    if target.count(-1) == 1 and all(e == -1 or not is_negative(e) for e in target):
        known = product(extent for extent in target if extent != -1)
        if known != 0:
            target[target.index(-1)] = source.type.size // known
    uneven = "a reshape changes the number of elements"
    if any(map(is_negative, target)) or not expect_equal(product(target), source.type.size, uneven):
        raise InputError(
            f"cannot reshape {describe_shape(source.shape)} to {describe_shape(shape)}"
        )
    return view(source, target, lambda axes: reindex(axes, tuple(target), source.shape))


def transpose(source: Value, order: Sequence[int]) -> Value:
    """Axis `k` of the result is axis `order[k]` of the source."""
    rank = len(source.shape)
    if len(order) != rank:
        raise InputError(f"{tuple(order)} is not an order for {rank} axes")
    moved = normalise_axes(order, rank)
    shape = [source.shape[axis] for axis in moved]
    return view(source, shape, lambda axes: [axes[moved.index(k)] for k in range(rank)])


def swap_axes(source: Value, first: int = -2, second: int = -1) -> Value:
    """Exchange two axes. The default transposes matrices."""
    order = list(range(len(source.shape)))
    first, second = normalise_axis(first, len(order)), normalise_axis(second, len(order))
    order[first], order[second] = second, first
    return transpose(source, order)


def along_axis(vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of an array of this rank."""
    return expand_dims(vector, range(1, rank - normalise_axis(axis, rank)))


def expand_dims(source: Value, axes: Sequence[int]) -> Value:
    """Insert axes of extent 1, at the given places in the result."""
    rank = len(source.shape) + len(axes)
    new, extents = normalise_axes(axes, rank), iter(source.shape)
    shape = [1 if axis in new else next(extents) for axis in range(rank)]
    return view(source, shape, lambda out: [var for k, var in enumerate(out) if k not in new])


def squeeze(source: Value, axes: Sequence[int] | None = None) -> Value:
    """Drop the given axes of extent 1, or all of them."""
    if axes is None:
        axes = [axis for axis, extent in enumerate(source.shape) if is_equal(extent, 1)]
    dropped = normalise_axes(axes, len(source.shape))
    if not all(expect_equal(source.shape[k], 1, "a squeezed extent is not 1") for k in dropped):
        raise InputError(f"cannot squeeze axes {tuple(axes)} of {describe_shape(source.shape)}")
    kept = [axis for axis in range(len(source.shape)) if axis not in dropped]
    return view(
        source,
        [source.shape[axis] for axis in kept],
        lambda out: [out[kept.index(k)] if k in kept else 0 for k in range(len(source.shape))],
    )


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that NumPy's rule gives."""
    rank = max(map(len, shapes))
    result: list[Index] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif (joint := broadcast_extent(result[axis], extent)) is not None:
                result[axis] = joint
            else:
                raise InputError(f"cannot broadcast {' with '.join(map(describe_shape, shapes))}")
    return tuple(result)


def broadcast_to(source: Value, shape: Sequence[Index]) -> Value:
    """Repeat the source along new leading axes and along axes of extent 1."""
    if source.shape == tuple(shape):
        return source
    lead = len(shape) - len(source.shape)
    pairs = list(zip(source.shape, shape[max(lead, 0) :], strict=False))
    steps = [step for pair in pairs if (step := broadcast_step(*pair)) is not None]
    if lead < 0 or len(steps) != len(pairs):
        raise InputError(
            f"cannot broadcast {describe_shape(source.shape)} to {describe_shape(shape)}"
        )
    return view(source, shape, lambda out: [out[lead + k] * step for k, step in enumerate(steps)])


def slice_axis(
    source: Value, axis: int, start: Index | None, stop: Index | None, step: Index = 1
) -> Value:
    """`source[start:stop:step]` along one axis, with Python's rules.

    A step that is not a plain integer must be positive.
    """
    if not isinstance(step, int):
        require((step - 1,), "a slice step that the data decides must be positive")
        part = slice_axis(source, axis, start, stop)
        axis = normalise_axis(axis, len(source.shape))
        spacing = minimum(maximum(step - 1, 0), source.shape[axis]) + 1  # no offset overflows
        shape = (*part.shape[:axis], ceil_div(part.shape[axis], spacing), *part.shape[axis + 1 :])
        return view(part, shape, lambda out: (*out[:axis], out[axis] * spacing, *out[axis + 1 :]))
    if step == 0:
        raise InputError("a slice step cannot be zero")
    axis = normalise_axis(axis, len(source.shape))
    extent = shortened(source.shape[axis])
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamp(bound: Index | None, default: Index) -> Index:
        if bound is None:
            return default
        if passes_the_end(bound, extent, VAST_OFFSET):
            return high
        if passes_the_end(-bound, extent, VAST_OFFSET):
            return low
        from_end = one_if_negative(bound)
        if from_end == 0:
            return clamp_to(bound, high)
        place = -clamp_to(-bound - extent * from_end, -low)
        return place if from_end == 1 else clamp_to(place, high)

    first, last = clamp(start, low if step > 0 else high), clamp(stop, high if step > 0 else low)
    length = -clamp_to((first - last) * (1 if step > 0 else -1), 0)
    if step > 0 and is_run_time(extent) and (margins := _margins(start, stop)):
        first, length = margins[0], _trimmed(extent, sum(margins))
    if passes_the_end(abs(step), extent, VAST_STEP):
        count, step = minimum(length, 1), 1
    else:
        count = ceil_div(length, abs(step))
    shape = (*source.shape[:axis], count, *source.shape[axis + 1 :])
    return view(
        source, shape, lambda out: (*out[:axis], first + out[axis] * step, *out[axis + 1 :])
    )


def _margins(start: Index | None, stop: Index | None) -> tuple[int, int] | None:
    """How many elements a slice such as `[2:-1]` drops at each end. None for any other slice."""
    before, after = start or 0, 0 if stop is None else -stop
    if not (isinstance(before, int) and isinstance(after, int)) or stop == 0:
        return None
    return (before, after) if 0 <= before <= VAST_OFFSET and 0 <= after <= VAST_OFFSET else None


def _trimmed(extent: Index, dropped: int) -> Index:
    """One formula for `x[2:]`, `x[1:-1]` and `x[1:][:-1]`, so that they are known to fit."""
    if isinstance(least := -extent, Least) and 0 in (least.left, least.right):
        extent = -least.left - least.right
    return -clamp_to(dropped - extent, 0)


def take_one(source: Value, axis: int, position: Index) -> Value:
    """The elements at one position of an axis, without that axis."""
    axis = normalise_axis(axis, len(source.shape))
    extent = source.shape[axis]
    place = position + extent * one_if_negative(position)
    problem = f"an index is out of range for axis {axis}"
    if not all(
        expect_at_most(low, high, problem, error=IndexError)
        for low, high in ((0, place), (place, extent - 1))
    ):
        raise InputError(
            f"index {format_index(position)} is out of range for axis {axis} of"
            f" {describe_shape(source.shape)}"
        )
    shape = source.shape[:axis] + source.shape[axis + 1 :]
    return view(source, shape, lambda out: (*out[:axis], place, *out[axis:]))


def flip(source: Value, axes: Sequence[int]) -> Value:
    """Reverse the order along some axes."""
    turned = normalise_axes(axes, len(source.shape))
    return view(
        source,
        source.shape,
        lambda out: [var.extent - 1 - var if k in turned else var for k, var in enumerate(out)],
    )


def tile(source: Value, repeats: Sequence[Index]) -> Value:
    """Copies of the whole array, with a count for each axis."""
    if len(repeats) != len(source.shape):
        raise InputError(f"{len(repeats)} repeats cannot tile an array of rank {len(source.shape)}")
    return view(
        source,
        [count * extent for count, extent in zip(repeats, source.shape, strict=True)],
        lambda out: [place % extent for place, extent in zip(out, source.shape, strict=True)],
    )
