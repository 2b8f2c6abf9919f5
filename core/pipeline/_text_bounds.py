"""Keep a graph that was read from text inside its arrays. No front end has vouched for it."""

import math
from typing import Any

import attrs
import numpy as np

from treadle._errors import InputError
from treadle.ir import Graph, Index, KernelCall, Node, Size, Value, View, is_less, specialise
from treadle.ir._indices._addressing import evaluate_index, evaluate_mask
from treadle.ir._indices._index import extreme, nonnegative, subexpressions, variables
from treadle.ir._kernels._bounds import check_bounds

_MOST_TRIED = 1 << 24  # places of a view that are tried one by one


def confined(graph: Graph) -> Graph:
    """Refuse a view that strays, and check each access of a kernel that might."""
    return graph.rewrite(_confine)


def _confine(node: Node) -> tuple[Value, ...] | None:
    if isinstance(node, View):
        _check_view(node)
    if isinstance(node, KernelCall):
        return attrs.evolve(node, kernel=check_bounds(node.kernel)).outputs
    bodies = {
        name.lstrip("_"): confined(field)
        for name, field in node.attributes.items()
        if isinstance(field, Graph)
    }
    return attrs.evolve(node, **bodies).outputs if bodies else None


def _check_view(view: View) -> None:
    for axis, (index, extent) in enumerate(zip(view.indices, view.source.shape, strict=True)):
        for margin in (index, extent - 1 - index):
            if not (_is_proved(view, margin) or _holds_everywhere(view, margin)):
                raise InputError(f"a view reads outside axis {axis} of {view.source.type}")


def _is_proved(view: View, margin: Index) -> bool:
    """Whether the margin is never negative. What that asks of the sizes becomes a guard."""
    if any(nonnegative(margin - fact) for fact in (0, *view.mask)):
        return True
    least = extreme(margin, False)
    return least is not None and not is_less(least, 0)


def _holds_everywhere(view: View, margin: Index) -> bool:
    """The same by trying each place, for which the sizes involved are specialised."""
    if 0 in [specialise(axis.extent) for axis in view.axes]:
        return True
    mask = tuple(c for c in view.mask if variables(c) & variables(margin) or not variables(c))
    parts = {part: None for index in (margin, *mask) for part in subexpressions(index)}
    axes = [axis for axis in view.axes if axis in parts]
    shape = [specialise(axis.extent) for axis in axes]
    if math.prod(shape) > _MOST_TRIED:
        raise InputError(f"a view of {view.source.type} may read outside it, and needs a mask")
    grid: dict[Any, Any] = {size: specialise(size) for size in parts if isinstance(size, Size)}
    grid.update(zip(axes, np.indices(shape, sparse=True), strict=True))
    try:
        return not np.any(evaluate_mask(mask, grid) & (evaluate_index(margin, grid) < 0))
    except OverflowError:
        return False
