"""ATen's fused attention, and its gradient."""

import math
from collections.abc import Callable

import attrs

from treadle import UnsupportedError, ops
from treadle.ir import (
    Graph,
    Index,
    Input,
    Op,
    Shape,
    TensorType,
    Value,
    at_most,
    ceil_div,
    maximum,
    minimum,
    specialise,
)
from treadle.ops import add, divide, elementwise, equal, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Operand, Table, total, typed
from treadle.plugins.torch._steps import Call

converts = Table()
_QUERY_BLOCK = 128  # its scores take as much memory as keys and values with heads of 64


def _repeat_heads(x: Value, queries: Value) -> Value:
    """Keys or values, with each head repeated for the query heads that use it."""
    batch, heads = queries.shape[:2]
    repeats = 1 if x.shape[1] == heads else specialise(heads // x.shape[1])
    shape = (x.shape[0], heads, *x.shape[2:])
    repeated = ops.view(x, shape, lambda at: (at[0], at[1] // repeats, *at[2:]))
    return ops.broadcast_to(ops.cast(repeated, x.dtype.accumulator), (batch, *shape[1:]))


def _factor(queries: Value, scale: Operand | None) -> Value:
    if scale is not None:
        return typed(scale, queries.dtype)
    if isinstance(depth := queries.shape[-1], int):
        return typed(1 / math.sqrt(depth or 1), queries.dtype)
    return divide(1, elementwise(Op.SQRT, typed(depth, queries.dtype)))


def _causal_mask(shape: Shape, top: Index = 0) -> Value:
    return ops.view(
        ops.constant(True), shape, lambda _: (), lambda at: at_most(at[-1], top + at[-2])
    )


def _score(
    products: TensorType, factor: Value, mask: Value | None, causal: bool, top: Index = 0
) -> tuple[tuple[Value, ...], Graph]:
    """The extras and the score of an `Attention`, for the queries from `top` on."""
    extras: dict[Value, Value] = {}

    def extra(value: Value) -> Value:
        broadcast = ops.broadcast_to(value, products.shape)
        return extras.setdefault(broadcast, Input(broadcast.type).output())

    first = Input(products).output()
    score = multiply(first, extra(factor))
    if mask:
        score = add(score, ops.cast(extra(mask), score.dtype))
    if causal:
        score = where(
            extra(_causal_mask(products.shape, top)), score, extra(typed(-math.inf, score.dtype))
        )
    return tuple(extras), Graph((first, *extras.values()), (score,))


def _rows(x: Value, top: Index, count: Index) -> Value:
    return ops.view(
        x, (*x.shape[:2], count, *x.shape[3:]), lambda at: (*at[:2], top + at[2], *at[3:])
    )


def _with_rows(x: Value, top: Index, rows: Value) -> Value:
    return ops.update(x, rows, lambda at: (*at[:2], top + at[2], *at[3:]))


@attrs.frozen
class _Scores:
    """The scores of an attention, a block of queries at a time, so that no array holds them all."""

    queries: Value
    keys: Value
    """One row for each key."""
    factor: Value
    mask: Value | None
    causal: bool

    def block(self, top: Index, count: Index) -> Value:
        """Of these queries, with the keys as far as any of them attends."""
        length = self.keys.shape[2]
        keys = _rows(self.keys, 0, minimum(length, top + count) if self.causal else length)
        products, mask = ops.matmul(_rows(self.queries, top, count), ops.swap_axes(keys)), self.mask
        if mask:
            mask = ops.broadcast_to(mask, (*self.queries.shape[:3], length))
            mask = ops.view(mask, products.shape, lambda at: (*at[:2], top + at[2], at[3]))
        extras, score = _score(products.type, self.factor, mask, self.causal, top)
        return score.rewrite(lambda _: None, [products, *extras]).outputs[0]

    def each_block(self, step: Callable[..., list[Value]], shapes: list[Shape]) -> list[Value]:
        """Pass arrays that start as zeros through `step(top, scores, *arrays)`."""
        length = self.queries.shape[2]
        zeros = [ops.broadcast_to(typed(0, self.queries.dtype), shape) for shape in shapes]
        if isinstance(length, int) and length <= 2 * _QUERY_BLOCK:
            return step(0, self.block(0, length), *zeros)

        def trip(number: Index, *arrays: Value) -> list[Value]:
            top = number * _QUERY_BLOCK
            is_even = length % _QUERY_BLOCK == 0
            count = _QUERY_BLOCK if is_even else maximum(minimum(_QUERY_BLOCK, length - top), 0)
            return step(top, self.block(top, count), *arrays)

        return ops.loop(trip, zeros, trips=ceil_div(length, _QUERY_BLOCK))

    def log_sum_exp(self) -> Value:
        def step(top: Index, scores: Value, so_far: Value) -> list[Value]:
            return [_with_rows(so_far, top, ops.reduce(ops.LogSumExp(), scores, [-1]))]

        return self.each_block(step, [self.queries.shape[:3]])[0]


def _blocked(mask: Value, causal: bool, products: Value) -> Value:
    """The queries that the mask leaves no key. They get zeros, while a NaN in the data stays."""
    if causal:
        mask = where(_causal_mask((*mask.shape[:-2], *products.shape[-2:])), mask, -math.inf)
    return equal(ops.reduce(ops.Fold(Op.MAX), mask, [-1], keepdims=True), -math.inf)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call,
    queries: Value,
    keys: Value,
    values: Value,
    dropout: float,
    causal: bool,
    attn_mask: Value | None,
    scale: Operand | None,
) -> list[Value]:
    if dropout:
        raise UnsupportedError("dropout is not supported")
    queries = ops.widen(queries)
    keys, values = _repeat_heads(keys, queries), _repeat_heads(values, queries)
    factor = _factor(queries, scale)
    # Only a gradient reads this, so inference never computes it.
    log_sum_exp = _Scores(queries, keys, factor, attn_mask, causal).log_sum_exp()
    keys = ops.swap_axes(keys)
    products = ops.matmul(queries, keys)
    extras, score = _score(products.type, factor, attn_mask, causal)
    keys = ops.broadcast_to(keys, (*keys.shape[:2], queries.shape[-1], keys.shape[-1]))
    values = ops.broadcast_to(values, (*keys.shape[:2], keys.shape[-1], values.shape[-1]))
    result = ops.Attention(queries, keys, values, extras, score).output()
    if attn_mask:
        result = where(_blocked(attn_mask, causal, products), 0, result)
        log_sum_exp = where(equal(log_sum_exp, -math.inf), 0, log_sum_exp)
    return [result, log_sum_exp]


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_gradient(
    call: Call,
    gradient: Value,
    queries: Value,
    keys: Value,
    values: Value,
    result: Value,
    log_sum_exp: Value,
    dropout: float,
    causal: bool,
    attn_mask: Value | None,
    scale: Operand | None,
) -> list[Value]:
    """It computes the weights again, and stores those of one block of queries."""
    if dropout:
        raise UnsupportedError("dropout is not supported")
    wide = queries.dtype.accumulator
    gradient, queries, result = (ops.cast(x, wide) for x in (gradient, queries, result))
    all_keys, all_values = _repeat_heads(keys, queries), _repeat_heads(values, queries)
    factor = _factor(queries, scale)
    means = total(multiply(gradient, result), [-1], keepdims=True)

    def gathered(x: Value, own: Value) -> Value:
        """Summed over the query heads that share each head."""
        if own.shape[1] == x.shape[1]:
            return x
        batch, heads, *rest = x.shape
        return total(ops.reshape(x, [batch, own.shape[1], heads // own.shape[1], *rest]), [2])

    def step(top: Index, scores: Value, of_queries: Value, *sums: Value) -> list[Value]:
        count, attended = scores.shape[2:]
        asking, incoming, mean, log_sum = (
            _rows(x, top, count)
            for x in (queries, gradient, means, ops.expand_dims(log_sum_exp, [-1]))
        )
        weights = elementwise(Op.EXP, subtract(scores, log_sum))
        of_weights = ops.matmul(incoming, ops.swap_axes(_rows(all_values, 0, attended)))
        of_products = multiply(multiply(weights, subtract(of_weights, mean)), factor)
        own = ops.matmul(of_products, _rows(all_keys, 0, attended))
        results = [_with_rows(of_queries, top, own)]
        for so_far, left, right in zip(
            sums, (of_products, weights), (asking, incoming), strict=True
        ):
            added = gathered(ops.matmul(ops.swap_axes(left), right), so_far)
            results.append(_with_rows(so_far, 0, add(_rows(so_far, 0, attended), added)))
        return results

    shapes = [queries.shape, *((queries.shape[0], *x.shape[1:]) for x in (keys, values))]
    return _Scores(queries, all_keys, factor, attn_mask, causal).each_block(step, shapes)
