"""A program to test on."""

from collections.abc import Sequence

import attrs

from treadle.ir import Array, Graph


@attrs.frozen(eq=False)
class Sample:
    """A graph, an array for each of its inputs, weights included, and a value for each size."""

    graph: Graph
    inputs: Sequence[Array] = attrs.field(repr=False)
    sizes: Sequence[int] = ()
    expected: Sequence[Array] | None = attrs.field(default=None, repr=False, kw_only=True)
    """The outputs, if they are known exactly and without evaluating the graph."""
