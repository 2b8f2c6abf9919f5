"""Compose chains of views, so that transposes and reshapes cancel."""

from typing import ClassVar

import attrs

from treadle.ir import (
    MAX_DIVISIONS,
    Fused,
    Graph,
    Iota,
    Node,
    Value,
    View,
    count_divisions,
    simplify_mask,
    substitute,
)
from treadle.pipeline import GraphPass


@attrs.frozen
class FoldViews(GraphPass):
    """Replace a view of a view by one view, or by none."""

    name: ClassVar[str] = "fold-views"

    def rewrite(self, node: Node) -> Value | None:
        match node:
            case View(Value(node=View() as inner), axes, indices, mask):
                located, inside = inner.locate(indices)
                if count_divisions(located + inside) > MAX_DIVISIONS:
                    copy = Fused.cut(Graph(inner.inputs, inner.outputs), frozenset())
                    return View(copy.output(), axes, indices, mask).output()
                node = View(inner.source, axes, located, simplify_mask(mask + inside))
            case View(Value(node=Iota(positions, index)), axes, indices, ()):
                values = dict(zip(positions, indices, strict=True))
                return Iota(axes, substitute(index, values)).output()
        if not isinstance(node, View):
            return None
        unchanged = node.types[0] == node.source.type and node.is_reshape
        return node.source if unchanged else node.output()
