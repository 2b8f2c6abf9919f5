"""Which memory a node would write in place."""

from treadle.ir._graphs._control import Control, Loop
from treadle.ir._graphs._graph import Node, Value
from treadle.ir._graphs._primitives import Fused, View
from treadle.ir._graphs._scatter import Scatter
from treadle.ir._graphs._update import Update


def storage_of(value: Value) -> Value:
    """The value whose memory this one shares: a reshape has none of its own."""
    while isinstance(node := value.node, View) and node.is_reshape:
        value = node.source
    return value


def overwritten(node: Node) -> list[Value]:
    """The operands whose memory a node would take over, if it were the last to read them."""
    if isinstance(node, Update | Scatter):
        return [node.base]
    if isinstance(node, Loop):
        return list(node.operands[: len(node.types)])
    if isinstance(node, Fused):
        operands, bodies = node.operands, (node.body,)
    elif isinstance(node, Control):
        operands, bodies = node.arguments, node.bodies  # type: ignore[assignment]
    else:
        return []
    found = []
    for body in bodies:
        wanted = {storage_of(value) for inner in body.nodes for value in overwritten(inner)}
        found += [
            outer for inner, outer in zip(body.inputs, operands, strict=True) if inner in wanted
        ]
    return found
