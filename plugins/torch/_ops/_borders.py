"""The gradients of ATen's paddings that repeat or mirror the edges of a tensor."""

import functools
from collections.abc import Callable, Sequence

from treadle import ops
from treadle.ir import Index, Value, is_less
from treadle.plugins.torch._ops._formulas import Table, total
from treadle.plugins.torch._steps import Call

converts = Table()


def _padded(x: Value, axis: int, before: Index, after: Index) -> Value:
    """With zeros. A negative width crops."""
    return ops.pad(x, [(before, after) if k == axis else (0, 0) for k in range(len(x.shape))])


def _repeated(border: Value, axis: int) -> tuple[Value, int]:
    return total(border, [axis], keepdims=True), 0


def _mirrored(border: Value, axis: int) -> tuple[Value, int]:
    return ops.flip(border, [axis]), 1


def _gradient(
    fold: Callable[[Value, int], tuple[Value, int]],
    call: Call,
    gradient: Value,
    x: Value,
    padding: Sequence[Index],
) -> Value:
    """One axis after another, add both borders to the elements that they were copied from.

    `fold` gives a border's share for those, and says how far from the edge the nearest one lies.
    """
    result = ops.widen(gradient)
    for axis, widths in enumerate(reversed([*zip(padding[::2], padding[1::2], strict=True)])):
        axis += len(x.shape) - len(padding) // 2
        before, after = (n if is_less(0, n) else 0 for n in widths)
        whole, extent = _padded(result, axis, before - widths[0], after - widths[1]), x.shape[axis]
        result = _padded(whole, axis, -before, -after)
        if before != 0:
            share, gap = fold(_padded(whole, axis, 0, -extent - after), axis)
            result = ops.add(result, _padded(share, axis, gap, extent - gap - share.shape[axis]))
        if after != 0:
            share, gap = fold(_padded(whole, axis, -before - extent, 0), axis)
            result = ops.add(result, _padded(share, axis, extent - gap - share.shape[axis], gap))
    return result


for _rank in (1, 2, 3):
    converts(f"replication_pad{_rank}d_backward")(functools.partial(_gradient, _repeated))
    converts(f"reflection_pad{_rank}d_backward")(functools.partial(_gradient, _mirrored))
