"""Choose the int arguments that are sizes of a program, so that one program serves every value.

Any other int gets a program for each value. One that only counts a loop's trips becomes a size at
once. One that also shapes arrays does when it has had a second value, as an axis does.
"""

from __future__ import annotations

from collections.abc import Collection

import attrs

from treadle.ir import (
    Constant,
    Control,
    Graph,
    Iota,
    Loop,
    Size,
    nested_nodes,
    sizes_in,
    sizes_of,
)
from treadle.plugins.numpy._arguments import Arguments
from treadle.runtime import ShapePattern

_NEARLY = 2  # as `range(1, steps - 1)` is to `steps`
_LONG = 16  # a limit on the trips of a `while` is likely to be greater


class CountsChanged(BaseException):
    """The arguments have to be sorted and traced again."""


@attrs.define
class Counts:
    _static: Collection[str]
    names: frozenset[str] = frozenset()
    _first: dict[str, int] = attrs.Factory(dict)
    _varied: set[str] = attrs.Factory(set)
    _shaping: set[str] = attrs.Factory(set)
    _needed: set[str] = attrs.Factory(set)  # by Python, while tracing

    def review(self, arguments: Arguments, graph: Graph, pattern: ShapePattern) -> None:
        """Raise `CountsChanged` if this trace of a function with loops shows a better choice."""
        ints = {name: n for name, n in arguments.ints.items() if name not in self._static}
        self._varied |= {name for name, n in ints.items() if self._first.setdefault(name, n) != n}
        for name, position in arguments.counts.items():
            if not isinstance(size := pattern.shapes[position][0], Size):
                self._needed.add(name)
            elif not _only_counts(graph, size):
                self._shaping.add(name)
        likely = {name for name, n in ints.items() if _may_count(graph, n)}
        names = ((self.names | likely) - self._shaping | self._varied) - self._needed
        if names != self.names:
            self.names = frozenset(names)
            raise CountsChanged


def _counting_loops(graph: Graph) -> list[Loop]:
    """An inner loop that runs to its end is compiled better if its length is known."""
    loops = [node for node in nested_nodes(graph) if isinstance(node, Loop)]
    inner = {node for loop in loops for node in nested_nodes(loop.body)}
    return [loop for loop in loops if loop.tested or loop not in inner]


def _may_count(graph: Graph, number: int) -> bool:
    """A guess, which saves tracing again for an int that is plainly something else."""
    counting, nodes = _counting_loops(graph), list(nested_nodes(graph))
    lengths = {loop.trips for loop in counting if isinstance(loop.trips, int)}
    if any(loop.trips is None for loop in counting):  # as in `while steps < most`
        constants = (node for node in nodes if isinstance(node, Constant) and not node.type.shape)
        lengths |= {int(c.array) for c in constants if c.type.dtype.kind == "i" and c.array > _LONG}
    is_extent = any(number in type_.shape for node in nodes for type_ in node.types)
    return not is_extent and any(abs(length - number) <= _NEARLY for length in lengths)


def _only_counts(graph: Graph, size: Size) -> bool:
    counting = _counting_loops(graph)
    for node in nested_nodes(graph):
        if isinstance(node, Loop) and node not in counting and size in sizes_in(node.trips or 0):
            return False
        is_number = isinstance(node, Iota) and not node.axes
        if node.inputs and not (is_number or isinstance(node, Control)) and size in sizes_of(node):
            return False
    return True
