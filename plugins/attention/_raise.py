"""Recognise a softmax between two matrix products, once it is spelled in primitives."""

import collections
from typing import ClassVar

import attrs

from treadle import IRError, ops
from treadle.ir import Constant, DType, Graph, Map, Node, Op, Reduce, Value, View
from treadle.pipeline import Context, GraphPass
from treadle.plugins.attention._score import Score
from treadle.schedule import Group

_MOST_SEARCHED = 256  # nodes before each product, so that the pass stays linear


@attrs.frozen
class RaiseAttention(GraphPass):
    """Replace matmul, maps, softmax and matmul by one op, where a scheduler takes it whole."""

    name: ClassVar[str] = "raise-attention"
    before: ClassVar[tuple[str, ...]] = ("treadle/fuse",)

    def run(self, graph: Graph, context: Context) -> Graph:
        reads = collections.Counter([*graph.outputs, *(v for n in graph.nodes for v in n.inputs)])
        originals = iter(graph.nodes)

        def rewrite(node: Node) -> Value | None:
            original = next(originals)
            # Readers are counted in the original graph, but the op takes the rewritten operands.
            found = _match(original)
            if not found or not _has_no_other_reader(original, found[1], reads):
                return None
            found = _match(node)
            if not found or not context.scheduler_for(Group(Graph.of(found[0]))):
                return None
            return found[0].output()

        return graph.rewrite(rewrite)


def _has_no_other_reader(last: Node, products: Value, reads: collections.Counter[Value]) -> bool:
    """Whether nothing else reads the scores or the weights, which would then be computed twice."""
    own: collections.Counter[Value] = collections.Counter()
    pending = [last]
    parents: dict[Value, list[Node]] = collections.defaultdict(list)
    for node in pending:  # grows, but never past another matmul
        for value in node.inputs[:1] if node is last else node.inputs:
            own[value] += 1
            parents[value].append(node)
            is_new = isinstance(value.node, Map | View | Reduce) and value.node not in pending
            if is_new and len(pending) < _MOST_SEARCHED:
                pending.append(value.node)
    derived = [products]
    for value in derived:
        if own[value] != reads[value]:
            return False
        derived += [
            v for n in parents[value] if n is not last for v in n.outputs if v not in derived
        ]
    return True


def _match(node: Node) -> tuple[ops.Attention, Value] | None:
    """The attention that ends in this node, and its first product."""
    if not isinstance(node, ops.MatMul):
        return None
    weights, zero_nan = _unwrapped(node.left), False
    match weights.node:
        case Map(Op.SELECT, [Value(node=Map(Op.NE, [a, b])), zero, kept]) if (
            a is b is kept and _is_zero(zero)
        ):
            weights, zero_nan = _unwrapped(kept), True
    if (scores := _softmax_source(weights)) is None:
        return None
    shape = node.left.shape
    if (score := Score.find(ops.reshape(scores, shape))) is None:
        return None

    def batched(matrix: Value) -> Value:
        whole = (*shape[:-2], *matrix.shape[-2:])
        return (ops.reshape if len(matrix.shape) > 2 else ops.broadcast_to)(matrix, whole)

    operands = map(batched, (*score.products.node.inputs, node.right))
    try:
        return ops.Attention(*operands, score.extras, score.graph, zero_nan), score.products  # type: ignore[call-arg,arg-type]
    except IRError:  # the products differ in dtype from the weights, and not only in storage
        return None


def _unwrapped(value: Value) -> Value:
    """Look through reshapes of the batch axes, and through casts to a storage type."""
    while True:
        match node := value.node:
            case View(source) if node.is_reshape and source.shape[-2:] == value.shape[-2:]:
                value = source
            case Map(Op.CAST, [source]) if source.dtype is value.dtype.accumulator:
                value = source
            case _:
                return value


def _is_zero(value: Value) -> bool:
    while isinstance(value.node, View):  # a mask only adds zeros
        value = value.node.source
    return isinstance(value.node, Constant) and not any(value.node.data)


def _softmax_source(weights: Value) -> Value | None:
    match weights.node:
        case Map(Op.DIV, [powers, total]):
            pass
        case Map(Op.MUL, [powers, Value(node=View(Value(node=Map(Op.DIV, [one, sums]))) as row)]):
            if (number := Constant.behind(one)) is None or (number.array != 1).any():
                return None
            total = row.with_inputs([sums]).output()
        case _:
            return None
    match powers.node:
        case Map(Op.EXP, [Value(node=Map(Op.SUB, [scores, row_max]))]):
            if _is_row_fold(total, Op.ADD, powers) and _is_row_fold(row_max, Op.MAX, scores):
                return scores
    return None


def _is_row_fold(value: Value, op: Op, source: Value) -> bool:
    """Whether the value has, all along each row, the fold of that row of the source."""
    view = value.node
    if not isinstance(view, View) or view.mask:
        return False
    narrow, wide = source.dtype, source.dtype.accumulator  # a 16-bit float is folded in float32
    match _before_cast(view.source, wide, narrow).node:
        case Reduce(ops.Fold(found), [operand], [axis]) if found is op:
            in_place = list(view.indices) == [var + 0 for var in view.axes[:-1]]
            same = _before_cast(operand, narrow, wide) is source
            return same and axis == len(view.axes) - 1 and in_place
    return False


def _before_cast(value: Value, old: DType, new: DType) -> Value:
    match value.node:
        case Map(Op.CAST, [source]) if (source.dtype, value.dtype) == (old, new):
            return source
    return value
