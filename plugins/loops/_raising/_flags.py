"""Read conditions on indices, such as `0 <= i - 1 < n`, out of the ops that compute them."""

from treadle.ir import Constant, DType, Graph, Index, Iota, Map, Node, Op, Value, View
from treadle.plugins.loops._raising._builder import Builder

_COMPARISONS = (Op.LT, Op.LE, Op.EQ, Op.NE)
_MOST_SELECTS = 8  # for one flag


def _scalar_behind(value: Value) -> Constant | None:
    constant = Constant.behind(value)
    return constant if constant and constant.array.size == 1 else None


def _difference(comparison: Map) -> Index | None:
    """The right side less the left, if both are indices."""
    sides: list[Index] = []
    for value in comparison.operands:
        if isinstance(value.node, Iota):
            sides.append(value.node.index)
        elif (constant := _scalar_behind(value)) and value.dtype is DType.INT64:
            sides.append(constant.array.item())
    return sides[1] - sides[0] if len(sides) == 2 else None


def implied(flag: Value, *, truth: bool) -> list[Index]:
    """What is zero or more where a bool scalar has this value."""
    if not isinstance(node := flag.node, Map):
        return []
    if node.op is Op.NOT:
        return implied(node.operands[0], truth=not truth)
    if node.op is (Op.AND if truth else Op.OR):
        return [fact for part in node.operands for fact in implied(part, truth=truth)]
    if node.op is Op.SELECT:  # `a and b`, or `a or b`, where one side cannot give this value
        test, then, otherwise = node.operands
        for taken, side, other in ((True, then, otherwise), (False, otherwise, then)):
            known = bool(other.node.array) if isinstance(other.node, Constant) else None
            if (not taken if other is test else known) is (not truth):
                return implied(test, truth=taken) + implied(side, truth=truth)
    if node.op not in _COMPARISONS or (gap := _difference(node)) is None:
        return []
    if node.op in (Op.EQ, Op.NE):
        return [gap, -gap] if truth == (node.op is Op.EQ) else []
    margin = gap - 1 if node.op is Op.LT else gap
    return [margin if truth else -1 - margin]


def is_usual(flag: Value, *, truth: bool) -> bool:
    """Whether a flag has this value in nearly all trips, as `i != j` is true."""
    if not isinstance(node := flag.node, Map):
        return False
    if node.op is Op.NOT:
        return is_usual(node.operands[0], truth=not truth)
    return node.op is (Op.NE if truth else Op.EQ) and _difference(node) is not None


def with_masks(graph: Graph) -> Graph:
    """Select by masks where a flag depends on indices alone. As an array, it would be stored."""
    build = Builder()

    def chosen(flag: Value, then: Value, otherwise: Value) -> Value:
        if constant := _scalar_behind(flag):
            return then if constant.array.item() else otherwise
        match flag.node:
            case Map(Op.NOT, [inner]):
                return chosen(inner, otherwise, then)
            case Map(Op.AND, [first, second]):
                return chosen(first, chosen(second, then, otherwise), otherwise)
            case Map(Op.OR, [first, second]):
                return chosen(first, then, chosen(second, then, otherwise))
            case Map(Op.SELECT, [test, first, second]):
                return chosen(test, chosen(first, then, otherwise), chosen(second, then, otherwise))
        if isinstance(flag.node, Map) and flag.node.op is Op.NE:
            then, otherwise = otherwise, then
            return build.where(flag.shape, tuple(implied(flag, truth=False)), then, otherwise)
        return build.where(flag.shape, tuple(implied(flag, truth=True)), then, otherwise)

    def rewrite(node: Node) -> Value | None:
        if not (isinstance(node, Map) and node.op is Op.SELECT and node.types[0].shape):
            return None
        flag = _pushed_down(node.operands[0], build)
        is_flag_itself = _pushed_down(node.output(), build) is not None
        if flag is None or is_flag_itself or _comparisons(flag) > _MOST_SELECTS:
            return None
        return chosen(flag, *node.operands[1:])

    return graph.rewrite(rewrite)


def _pushed_down(flag: Value, build: Builder, view: View | None = None) -> Value | None:
    """The flag as logic on comparisons of indices with no view between, if that is all it is."""
    node = flag.node
    if _scalar_behind(flag) or isinstance(node, Iota):
        return build.view(flag, view.types[0].shape, view.indices) if view else flag
    if isinstance(node, View) and not node.mask:
        joined = build.view(flag, view.types[0].shape, view.indices).node if view else node
        return _pushed_down(joined.source, build, joined) if isinstance(joined, View) else None
    if not isinstance(node, Map) or flag.dtype is not DType.BOOL:
        return None
    is_logic = node.op in (Op.NOT, Op.AND, Op.OR, Op.SELECT)
    if not is_logic and (node.op not in _COMPARISONS or _difference(node) is None):
        return None
    operands = [part for value in node.operands if (part := _pushed_down(value, build, view))]
    return build.map(node.op, *operands) if len(operands) == len(node.operands) else None


def _comparisons(flag: Value) -> int:
    if not isinstance(flag.node, Map):
        return 0
    return 1 if flag.node.op in _COMPARISONS else sum(map(_comparisons, flag.node.operands))
