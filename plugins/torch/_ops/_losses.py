"""ATen's losses that check their data, or whose decompositions would need too much memory."""

from treadle import ops
from treadle.ir import DType, Index, Op, Value
from treadle.ops import add, divide, elementwise, equal, less, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Table, filled, require, total, typed, widened
from treadle.plugins.torch._steps import Call

converts = Table()
_NO_REDUCTION, _MEAN = 0, 1  # ATen's codes for what a loss does with its terms
_LEAST_LOG = -100  # torch clamps the logarithms of a cross entropy to this


def _reduced(loss: Value, reduction: int) -> Value:
    if reduction == _NO_REDUCTION or not loss.shape:
        return loss
    axes = range(len(loss.shape))
    return ops.mean(loss, axes) if reduction == _MEAN else total(loss, axes)


@converts("binary_cross_entropy")
def _binary_cross_entropy(
    call: Call, x: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    x, target = widened(x, call.dtype), widened(target, call.dtype)
    logs = elementwise(Op.LOG1P, elementwise(Op.NEG, x)), elementwise(Op.LOG, x)
    of_miss, of_hit = (elementwise(Op.MAX, log, _LEAST_LOG) for log in logs)
    loss = subtract(multiply(subtract(target, 1), of_miss), multiply(target, of_hit))
    loss = multiply(loss, widened(weight, call.dtype)) if weight else loss
    loss = _reduced(loss, reduction)
    for name, p in (("input", x), ("target", target)):
        inside = ops.bitwise_and(ops.less_equal(0, p), ops.less_equal(p, 1))
        loss = require(loss, inside, f"all elements of {name} should be between 0 and 1")
    return loss


class _Labels:
    """The scores and targets of `multilabel_margin_loss`, as rows. A -1 ends a target."""

    def __init__(self, x: Value, target: Value) -> None:
        shape = (1, 1, *x.shape)[-2:]
        self.scores, target = ops.reshape(ops.widen(x), shape), ops.reshape(target, shape)
        classes = ops.size_value(shape[1])
        inside = ops.bitwise_and(ops.less_equal(-1, target), less(target, classes))
        target = require(target, inside, "a target is out of range")
        ends = where(less(target, 0), ops.arange(shape[1]), classes)
        self._counts = ops.reduce(ops.Fold(Op.MIN), ends, [1], keepdims=True)
        self.longest = ops.run_time_size(
            ops.reduce(ops.Fold(Op.MAX), ops.pad(self._counts, [(1, 0), (0, 0)]), [0, 1])
        )
        is_listed = less(ops.arange(shape[1]), self._counts)
        self._labels = where(is_listed, target, 0)
        flags = ops.cast(is_listed, DType.INT32)
        marks = ops.put_along_axis(filled(shape, 0, DType.INT32), self._labels, flags, 1, Op.MAX)
        self.is_target = less(0, marks)

    def label(self, k: Index) -> Value:
        """A column of each row's label number `k`."""
        return ops.view(self._labels, self._counts.shape, lambda at: (at[0], k))

    def margins(self, k: Index) -> Value:
        """By how much each class that is no target comes within 1 of label number `k`, or 0."""
        gaps = add(subtract(1, ops.take_along_axis(self.scores, self.label(k), 1)), self.scores)
        counts = where(
            self.is_target, typed(False, DType.BOOL), less(ops.size_value(k), self._counts)
        )
        return where(ops.bitwise_and(counts, less(0, gaps)), gaps, 0)


@converts("multilabel_margin_loss_forward")
def _multilabel_margin(call: Call, x: Value, target: Value, reduction: int) -> list[Value]:
    rows = _Labels(x, target)
    zeros = filled(rows.scores.shape[:1], 0, rows.scores.dtype)
    (sums,) = ops.loop(
        lambda k, sums: [add(sums, total(rows.margins(k), [1]))], [zeros], trips=rows.longest
    )
    losses = ops.reshape(divide(sums, typed(rows.scores.shape[1], sums.dtype)), x.shape[:-1])
    return [_reduced(losses, reduction), ops.reshape(rows.is_target, target.shape)]


@converts("multilabel_margin_loss_backward")
def _multilabel_margin_gradient(
    call: Call, gradient: Value, x: Value, target: Value, reduction: int, is_target: Value
) -> Value:
    rows = _Labels(x, target)
    (count, classes), dtype = rows.scores.shape, rows.scores.dtype

    def step(k: Index, slopes: Value) -> list[Value]:
        rises = ops.cast(less(0, rows.margins(k)), dtype)
        falls = where(equal(ops.arange(classes), rows.label(k)), total(rises, [1], True), 0)
        return [add(slopes, subtract(rises, falls))]

    (slopes,) = ops.loop(step, [filled([count, classes], 0, dtype)], trips=rows.longest)
    slopes = divide(slopes, typed(count * classes if reduction == _MEAN else classes, dtype))
    gradient = ops.reshape(ops.cast(gradient, dtype), [gradient.type.size, 1])
    return ops.reshape(multiply(slopes, gradient), x.shape)
