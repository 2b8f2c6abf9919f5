"""Compose chains of views, so that transposes and reshapes cancel."""

from typing import ClassVar

import attrs

from treadle.ir import (
    Fused,
    Graph,
    Iota,
    Least,
    Node,
    Quotient,
    Remainder,
    Value,
    View,
    simplify_mask,
    subexpressions,
    substitute,
)
from treadle.pipeline import GraphPass

# Each reshape of a transpose, or reflection, may double an index. Past this, a view is stored.
_MOST_DIVISIONS = 64
_DIVISIONS: dict[type, int] = {Quotient: 1, Remainder: 1, Least: 2}  # minima simplify slowly


@attrs.frozen
class FoldViews(GraphPass):
    """Replace a view of a view by one view, or by none."""

    name: ClassVar[str] = "fold-views"

    def rewrite(self, node: Node) -> Value | None:
        match node:
            case View(Value(node=View() as inner), axes, indices, mask):
                located, inside = inner.locate(indices)
                parts = (part for index in located + inside for part in subexpressions(index))
                if sum(_DIVISIONS.get(type(part), 0) for part in parts) > _MOST_DIVISIONS:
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
