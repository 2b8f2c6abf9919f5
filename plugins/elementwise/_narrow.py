"""Choose the lanes of a short formula whose results are narrow, such as `x < y`."""

from treadle.ir import Gather, Map, Node, Op, Traits, stride
from treadle.schedule import Group

_MOST_LANES = 32
_LONG_ROW = 256  # in a shorter row, the masked tail costs more than the lanes save
_MOST_INSTRUCTIONS = 64  # in a longer formula, the stores are not what takes the time
_DIVIDING = (Op.POW, Op.FLOOR_DIV, Op.FLOOR_MOD, Op.TRUNC_DIV)


def filling_lanes(group: Group, inner: list[str], traits: Traits) -> int:
    """As many as fill a vector with results, or 1 if that does not pay.

    Wider operands then take several vectors each, and the results are packed from those.
    """
    (domain,), nodes = group.domains, group.graph.nodes
    columns = domain.extent(inner)
    if (isinstance(columns, int) and columns < _LONG_ROW) or any(map(_is_long, nodes)):
        return 1
    steps = {stride(offset, domain.axes[inner[-1]]) for offset in group.offsets(domain)}
    if not steps <= {0, 1} or any(element.mask for element in domain.elements):
        return 1
    result_bytes = max(value.dtype.itemsize for value in group.graph.outputs)
    lanes = min(_MOST_LANES, traits.vector_bytes // result_bytes)
    maps = [node for node in nodes if isinstance(node, Map)]
    work = sum(lanes * node.operands[-1].dtype.accumulator.itemsize for node in maps)
    return lanes if result_bytes < 4 and work <= _MOST_INSTRUCTIONS * traits.vector_bytes else 1


def _is_long(node: Node) -> bool:
    """Whether it may take many instructions for a vector."""
    if not isinstance(node, Map):
        return isinstance(node, Gather)
    return node.op.kinds == "f" or (node.op in _DIVIDING and node.types[0].dtype.itemsize > 1)
