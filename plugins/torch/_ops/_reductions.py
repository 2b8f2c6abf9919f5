"""ATen's reductions and scans."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

from treadle import UnsupportedError, ops
from treadle.ir import DType, Op, Value, is_run_time, product, require
from treadle.ops import divide, elementwise, multiply, subtract
from treadle.plugins.torch._ops._formulas import Operand, Table, constant, ranked, typed
from treadle.plugins.torch._steps import Call

Axes: TypeAlias = Sequence[int] | int | None

converts = Table()


def _axes(x: Value, axes: Axes) -> Sequence[int]:
    """None and an empty list both mean all."""
    listed = [axes] if isinstance(axes, int) else axes
    rank = len(x.shape)
    return ops.normalise_axes(listed, rank) if listed and rank else range(rank)


def _folder(op: Op, dtype: DType) -> ops.Fold:
    return ops.Fold(ops.op_for(op, dtype))


def _require_elements(x: Value, axes: Sequence[int]) -> None:
    """Tracing refuses the extreme of nothing, unless the data decides the extent."""
    extents = (x.shape[axis] - 1 for axis in axes if is_run_time(x.shape[axis]))
    require(tuple(extents), "an empty axis has no greatest or least element", error=RuntimeError)


def _fold(op: Op, call: Call, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    x, reduced = ops.cast(x, call.dtype), _axes(x, axes)
    if op in (Op.MAX, Op.MIN):
        _require_elements(x, reduced)
    return ops.reduce(_folder(op, x.dtype), x, reduced, keepdims=keepdim) if reduced else x


def _test(op: Op, call: Call, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    x, reduced = ops.cast(x, DType.BOOL), () if axes == [] else _axes(x, axes)
    return ops.reduce(ops.Fold(op), x, reduced, keepdims=keepdim) if reduced else x


def _ordered(x: Value) -> Value:
    return ops.cast(x, DType.UINT8) if x.dtype is DType.BOOL else x


def _position(op: Op, call: Call, x: Value, axis: int | None, keepdim: bool) -> Value:
    if not x.shape:
        return typed(0, DType.INT64)
    _require_elements(x, _axes(x, axis))
    return ops.reduce(ops.ArgExtreme(op), x, _axes(x, axis), keepdims=keepdim)


def _extreme(op: Op, call: Call, x: Value, axis: int, keepdim: bool) -> list[Value]:
    return [_fold(op, call, x, axis, keepdim), _position(op, call, x, axis, keepdim)]


def _scan(op: Op, call: Call, x: Value, axis: int) -> Value:
    x = ops.cast(x, call.dtype)
    if not x.shape:
        return x
    prefixes = ops.scan(_folder(op, x.dtype), x, axis)
    # ATen's sum starts from 0.0, so it is never -0.0.
    return elementwise(op, prefixes, 0) if op is Op.ADD and x.dtype.kind == "f" else prefixes


for _names, _converter, _op in (
    ("sum sum.dim_IntList", _fold, Op.ADD),
    ("prod prod.dim_int", _fold, Op.MUL),
    ("amax max", _fold, Op.MAX),
    ("amin min", _fold, Op.MIN),
    ("any any.dim any.dims", _test, Op.OR),
    ("all all.dim all.dims", _test, Op.AND),
    ("argmax", _position, Op.MAX),
    ("argmin", _position, Op.MIN),
    ("max.dim", _extreme, Op.MAX),
    ("min.dim", _extreme, Op.MIN),
    ("cumsum", _scan, Op.ADD),
    ("cumprod", _scan, Op.MUL),
):
    converts(_names)(functools.partial(_converter, _op))


@converts("mean mean.dim")
def _mean(call: Call, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    x = ops.cast(x, call.dtype.accumulator)
    return ops.mean(x, _axes(x, axes), keepdims=keepdim) if x.shape else x


@converts("hash_tensor")
def _hash(call: Call, x: Value, axes: Axes, keepdim: bool, mode: int) -> Value:
    """The exclusive or of the elements' bits, once each is 64 bits wide."""
    if mode:
        raise UnsupportedError(f"it has no mode {mode}")
    wide = ops.cast(x, DType.FLOAT64 if x.dtype.kind == "f" else DType.INT64)
    return _fold(Op.XOR, call, ops.bitcast(wide, DType.UINT64), axes, keepdim)


@converts("logsumexp")
def _log_sum_exp(call: Call, x: Value, axes: Axes, keepdim: bool) -> Value:
    x = ops.cast(x, call.dtype)
    return ops.reduce(ops.LogSumExp(), x, _axes(x, axes), keepdims=keepdim) if x.shape else x


@converts("var.correction")
def _variance(call: Call, x: Value, axes: Axes, correction: Operand | None, keepdim: bool) -> Value:
    lost, keepdim = 1 if correction is None else constant(correction), keepdim and bool(x.shape)
    x = ranked(ops.cast(x, call.dtype.accumulator))
    reduced = _axes(x, axes)
    if float(lost).is_integer():
        return ops.variance(x, reduced, keepdims=keepdim, ddof=int(lost))
    count = typed(product(x.shape[axis] for axis in reduced), x.dtype)
    freedom = elementwise(Op.MAX, subtract(count, lost), 0)
    return divide(multiply(ops.variance(x, reduced, keepdims=keepdim), count), freedom)


@converts("std.correction")
def _deviation(
    call: Call, x: Value, axes: Axes, correction: Operand | None, keepdim: bool
) -> Value:
    return elementwise(Op.SQRT, _variance(call, x, axes, correction, keepdim))


for _name, _spread in (("var", _variance), ("std", _deviation)):
    converts(f"{_name}_mean.correction")(
        lambda call, x, axes, correction, keepdim, spread=_spread: [
            spread(call, x, axes, correction, keepdim),
            _mean(call, x, axes, keepdim),
        ]
    )
