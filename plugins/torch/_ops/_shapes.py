"""ATen's ops that make tensors, or move elements to places that their shapes decide."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle import UnsupportedError, ops
from treadle.ir import (
    DType,
    Index,
    Value,
    Var,
    ceil_div,
    is_equal,
    is_less,
    maximum,
    minimum,
    require,
    specialise,
)
from treadle.ops import add, multiply
from treadle.plugins.torch._ops._formulas import Operand, Table, constant, filled, fitted, typed
from treadle.plugins.torch._ops._slices import not_below, replaced, slice_bounds
from treadle.plugins.torch._steps import Call

converts = Table()

converts("sym_size.int")(lambda call, x, axis: x.shape[axis])
converts("sym_numel")(lambda call, x: x.type.size)
converts("alias detach detach_copy clone lift_fresh lift_fresh_copy _to_copy")(lambda call, x: x)
converts("convert_element_type", "prims")(lambda call, x, dtype: x)
converts("view view_copy _unsafe_view")(lambda call, x, shape: ops.reshape(x, shape))
converts("permute")(lambda call, x, order: ops.transpose(x, order))
converts("transpose.int")(
    lambda call, x, first, second: ops.swap_axes(x, first, second) if x.shape else x
)
converts("t")(lambda call, x: ops.swap_axes(x, 0, -1) if x.shape else x)
converts("unsqueeze")(lambda call, x, axis: ops.expand_dims(x, [axis]))
converts("select.int select_copy.int")(
    lambda call, x, axis, position: ops.take_one(x, axis, position)
)
converts("flip")(lambda call, x, axes: ops.flip(x, axes) if x.shape else x)
converts("stack")(lambda call, parts, axis: ops.stack([typed(x, call.dtype) for x in parts], axis))
converts("tril")(lambda call, x, offset: ops.triangle(x, offset, upper=False))
converts("triu")(lambda call, x, offset: ops.triangle(x, offset, upper=True))
converts("copy copy_")(lambda call, x, source, non_blocking: ops.broadcast_to(source, x.shape))

converts("full")(lambda call, shape, number: filled(shape, number, call.dtype))
converts("ones")(lambda call, shape: filled(shape, 1, call.dtype))
converts("zeros _efficientzerotensor empty.memory_format empty_strided empty_permuted")(
    lambda call, shape, *layout: filled(shape, 0, call.dtype)
)
converts("new_full")(lambda call, x, shape, number: filled(shape, number, call.dtype))
converts("new_ones")(lambda call, x, shape: filled(shape, 1, call.dtype))
converts("new_zeros")(lambda call, x, shape: filled(shape, 0, call.dtype))
converts("full_like fill.Scalar fill.Tensor")(lambda call, x, n: filled(x.shape, n, call.dtype))
converts("ones_like")(lambda call, x: filled(x.shape, 1, call.dtype))
converts("zeros_like zero")(lambda call, x: filled(x.shape, 0, call.dtype))
converts("scalar_tensor")(lambda call, number: typed(number, call.dtype))


@converts("arange arange.start arange.start_step")
def _arange(call: Call, *bounds: Any) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not any(isinstance(bound, float | Value) for bound in bounds):
        stride = specialise(step)
        count = ceil_div(end - start if stride > 0 else start - end, abs(stride))
        return ops.arange(not_below(count, 0), start, stride)
    if call.dtype.kind != "f":
        raise UnsupportedError("integers need bounds that are integers")
    start, end, step = map(constant, (start, end, step))
    exact = all(float(number).is_integer() for number in (start, step))
    places = ops.arange(math.ceil((end - start) / step))
    if exact:  # no need for float64, which a device may lack
        return add(multiply(places, int(step)), int(start))
    return add(multiply(ops.cast(places, DType.FLOAT64), step), start)


@converts("iota", "prims")
def _iota(call: Call, length: Index, start: Index, step: Index, **placement: Any) -> Value:
    return ops.arange(length, start, step)


@converts("view.dtype")
def _bitcast(call: Call, x: Value, dtype: DType) -> Value:
    if x.dtype.itemsize != dtype.itemsize or DType.BOOL in (x.dtype, dtype):
        raise UnsupportedError(f"{x.dtype} cannot be read as {dtype}")
    return ops.bitcast(x, dtype)


@converts("expand")
def _expand(call: Call, x: Value, shape: Sequence[Index], implicit: bool) -> Value:
    lead = len(shape) - len(x.shape)
    return ops.broadcast_to(x, [x.shape[k - lead] if n == -1 else n for k, n in enumerate(shape)])


@converts("squeeze squeeze.dim squeeze.dims")
def _squeeze(call: Call, x: Value, axes: Sequence[int] | int | None = None) -> Value:
    if axes is None or not x.shape:
        return ops.squeeze(x)
    listed = [axes] if isinstance(axes, int) else axes
    return ops.squeeze(x, [axis for axis in listed if is_equal(x.shape[axis], 1)])


def _narrow(x: Value, axis: int, first: Index, count: Index, step: int = 1) -> Value:
    shape = replaced(x.shape, axis, count)
    return ops.view(x, shape, lambda at: replaced(at, axis, first + at[axis] * step))


@converts("slice.Tensor slice_copy.Tensor")
def _slice(
    call: Call, x: Value, axis: int, start: Index | None, end: Index | None, step: Index
) -> Value:
    stride = specialise(step)
    return _narrow(x, axis, *slice_bounds(x.shape[axis], start, end, stride), stride)


@converts("split_with_sizes")
def _split_with_sizes(call: Call, x: Value, sizes: Sequence[Index], axis: int) -> list[Value]:
    rest = x.shape[axis] - sum(sizes)
    require((*sizes, rest, -rest), "the sizes of a split do not add up to the length of its axis")
    return [_narrow(x, axis, sum(sizes[:k]), size) for k, size in enumerate(sizes)]


@converts("split.Tensor")
def _split(call: Call, x: Value, size: Index, axis: int) -> list[Value]:
    whole = len(call.dtypes) - 1
    return _split_with_sizes(call, x, [*[size] * whole, x.shape[axis] - size * whole], axis)


@converts("unbind.int")
def _unbind(call: Call, x: Value, axis: int) -> list[Value]:
    return [ops.take_one(x, axis, k) for k in range(len(call.dtypes))]


@converts("cat")
def _concatenate(call: Call, parts: Sequence[Value], axis: int) -> Value:
    # An empty vector may stand beside tensors of any rank.
    if not (kept := [ops.cast(part, call.dtype) for part in parts if part.shape != (0,)]):
        return parts[0]
    return ops.concatenate(kept, axis) if len(kept) > 1 else kept[0]


@converts("repeat")
def _repeat(call: Call, x: Value, counts: Sequence[Index]) -> Value:
    return ops.tile(ops.expand_dims(x, range(len(counts) - len(x.shape))), counts)


@converts("roll")
def _roll(call: Call, x: Value, shifts: Sequence[Index], axes: Sequence[int]) -> Value:
    if x.type.size == 0:
        return x
    if not axes or not x.shape:
        return ops.reshape(_roll(call, ops.reshape(x, [x.type.size]), shifts, [0]), x.shape)
    moves: list[Index] = [0] * len(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        moves[axis] += shift

    def locate(at: Sequence[Var]) -> list[Index]:
        return [(i + -move % n) % n for i, move, n in zip(at, moves, x.shape, strict=True)]

    return ops.view(x, x.shape, locate)


@converts("unfold")
def _unfold(call: Call, x: Value, axis: int, size: int, step: int) -> Value:
    if not x.shape:
        return ops.broadcast_to(x, [size])
    require((x.shape[axis] - size,), "the window of unfold is longer than its axis")
    shape = [*replaced(x.shape, axis, (x.shape[axis] - size) // step + 1), size]
    return ops.view(x, shape, lambda at: replaced(at[:-1], axis, at[:-1][axis] * step + at[-1]))


@converts("diagonal")
def _diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    axes = ops.normalise_axes([first, second], len(x.shape))
    x = ops.transpose(x, [*(k for k in range(len(x.shape)) if k not in axes), *axes])
    row, column = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(x.shape[-2] - row, x.shape[-1] - column), 0)
    shape = (*x.shape[:-2], length)
    return ops.view(x, shape, lambda at: (*at[:-1], at[-1] + row, at[-1] + column))


@converts("as_strided as_strided_copy")
def _as_strided(
    call: Call, x: Value, shape: Sequence[Index], strides: Sequence[Index], offset: Index | None
) -> Value:
    """It is used only where `x` is all of its storage, in order."""

    def locate(at: Sequence[Var]) -> list[Index]:
        return [sum((i * stride for i, stride in zip(at, strides, strict=True)), offset or 0)]

    return ops.view(ops.reshape(x, [x.type.size]), shape, locate)


@converts("as_strided_scatter")
def _as_strided_scatter(call: Call, x: Value, new: Value, *layout: Any) -> Value:
    places, flat = (
        _as_strided(call, ops.arange(x.type.size), *layout),
        ops.reshape(x, [x.type.size]),
    )
    return ops.reshape(ops.put_points(flat, [places], ops.cast(new, x.dtype), None), x.shape)


def _widths(x: Value, padding: Sequence[Index]) -> list[tuple[Index, Index]]:
    """torch lists them from the last axis back."""
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return [*[(0, 0)] * (len(x.shape) - len(pairs)), *reversed(pairs)]


@converts("constant_pad_nd")
def _pad(call: Call, x: Value, padding: Sequence[Index], number: Operand) -> Value:
    return ops.pad(x, _widths(x, padding), fill=fitted(number, x.dtype))


def _pad_from_inside(mode: str) -> Callable[..., Value]:
    def convert(call: Call, x: Value, padding: Sequence[Index]) -> Value:
        # Unlike NumPy's, a negative width crops last.
        grown = ops.pad(x, _widths(x, [n if is_less(0, n) else 0 for n in padding]), mode)
        return ops.pad(grown, _widths(x, [n if is_less(n, 0) else 0 for n in padding]))

    return convert


converts("reflection_pad1d reflection_pad2d reflection_pad3d")(_pad_from_inside("reflect"))
converts("replication_pad1d replication_pad2d replication_pad3d")(_pad_from_inside("edge"))
