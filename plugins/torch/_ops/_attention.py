"""ATen's fused attention, and its gradient."""

import math

from treadle import UnsupportedError, ops
from treadle.ir import Graph, Input, Op, Shape, TensorType, Value, at_most, specialise
from treadle.ops import add, divide, elementwise, equal, multiply, subtract, where
from treadle.plugins.torch._ops._formulas import Operand, Table, total, typed
from treadle.plugins.torch._steps import Call

converts = Table()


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


def _causal_mask(shape: Shape) -> Value:
    return ops.view(ops.constant(True), shape, lambda _: (), lambda at: at_most(at[-1], at[-2]))


def _score(
    products: TensorType, factor: Value, mask: Value | None, causal: bool
) -> tuple[tuple[Value, ...], Graph]:
    """The extras and the score of an `Attention`."""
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
            extra(_causal_mask(products.shape)), score, extra(typed(-math.inf, score.dtype))
        )
    return tuple(extras), Graph((first, *extras.values()), (score,))


def _scores(products: Value, extras: tuple[Value, ...], score: Graph) -> Value:
    return score.rewrite(lambda _: None, [products, *extras]).outputs[0]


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
    keys, values = ops.swap_axes(_repeat_heads(keys, queries)), _repeat_heads(values, queries)
    products = ops.matmul(queries, keys)
    extras, score = _score(products.type, _factor(queries, scale), attn_mask, causal)
    keys = ops.broadcast_to(keys, (*keys.shape[:2], queries.shape[-1], keys.shape[-1]))
    values = ops.broadcast_to(values, (*keys.shape[:2], keys.shape[-1], values.shape[-1]))
    result = ops.Attention(queries, keys, values, extras, score).output()
    # Only a gradient reads this, so inference never computes it.
    log_sum_exp = ops.reduce(ops.LogSumExp(), _scores(products, extras, score), [-1])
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
    """It computes the weights again, and unlike the forward kernel it stores them."""
    if dropout:
        raise UnsupportedError("dropout is not supported")
    wide = queries.dtype.accumulator
    gradient, queries, result = (ops.cast(x, wide) for x in (gradient, queries, result))
    all_keys, factor = _repeat_heads(keys, queries), _factor(queries, scale)
    products = ops.matmul(queries, ops.swap_axes(all_keys))
    scores = _scores(products, *_score(products.type, factor, attn_mask, causal))
    weights = elementwise(Op.EXP, subtract(scores, ops.expand_dims(log_sum_exp, [-1])))
    of_weights = ops.matmul(gradient, ops.swap_axes(_repeat_heads(values, queries)))
    mean = total(multiply(gradient, result), [-1], keepdims=True)
    of_products = multiply(multiply(weights, subtract(of_weights, mean)), factor)

    def gathered(x: Value, own: Value) -> Value:
        """Summed over the query heads that share each head."""
        if own.shape[1] == x.shape[1]:
            return x
        batch, heads, *rest = x.shape
        return total(ops.reshape(x, [batch, own.shape[1], heads // own.shape[1], *rest]), [2])

    return [
        ops.matmul(of_products, all_keys),
        gathered(ops.matmul(ops.swap_axes(of_products), queries), keys),
        gathered(ops.matmul(ops.swap_axes(weights), gradient), values),
    ]
