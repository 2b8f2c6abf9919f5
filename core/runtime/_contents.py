"""Guards on what is in a call's arguments, for values that decide a shape or a branch."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle._errors import UnsupportedError
from treadle.ir import (
    Array,
    Control,
    Graph,
    Index,
    Input,
    Size,
    Value,
    evaluate_index,
    is_run_time,
)
from treadle.ir._graphs._primitives import sizes_of

_LARGEST = 1024  # elements. A guard runs on the host in every call, so it must not be the model.


@attrs.frozen(eq=False)
class _Probe:
    """What computes one value. A source is the position of an argument, or a weight."""

    graph: Graph
    sources: tuple[int | Array, ...]
    counts: frozenset[Index]

    def is_small(self, sizes: Mapping[Size, int]) -> bool:
        return all(evaluate_index(count, sizes) <= _LARGEST for count in self.counts)

    def __call__(self, arguments: Sequence[Any], sizes: Mapping[Size, int]) -> Array:
        arrays = [
            np.asarray(arguments[source] if isinstance(source, int) else source, value.dtype.numpy)
            for source, value in zip(self.sources, self.graph.inputs, strict=True)
        ]
        return np.asarray(self.graph.evaluate(arrays, sizes)[0])


@attrs.frozen(eq=False)
class ContentGuard:
    """A value that a graph took for a constant. Only that value counts, not what it came from."""

    probe: _Probe
    shape: tuple[int, ...]
    data: bytes

    def holds(self, arguments: Sequence[Any], values: tuple[int, ...]) -> bool:
        sizes = dict(zip(self.probe.graph.sizes, values, strict=True))
        if not self.probe.is_small(sizes):
            return False
        found = self.probe(arguments, sizes)
        return found.shape == self.shape and found.tobytes() == self.data


@attrs.frozen
class Observer:
    """Answers questions about values from the call at hand, and keeps the answers as guards."""

    inputs: Sequence[Value]
    arguments: Sequence[Any]
    weights: Mapping[str, Array]
    sizes: Mapping[Size, int]
    guards: dict[Value, ContentGuard] = attrs.Factory(dict)

    def specialise(self, value: Value) -> Array:
        nodes = Graph((), (value,)).nodes
        leaves = [node for node in nodes if isinstance(node, Input)]
        is_carried = any(not leaf.fixed and leaf.output() not in self.inputs for leaf in leaves)
        if is_carried or any(
            isinstance(node, Control) or any(map(is_run_time, sizes_of(node))) for node in nodes
        ):
            raise UnsupportedError(
                "an input that must be known while compiling is decided only as the program runs"
            )
        probe = _Probe(
            Graph(tuple(leaf.output() for leaf in leaves), (value,), tuple(self.sizes)),
            tuple(
                self.weights[leaf.label] if leaf.fixed else self.inputs.index(leaf.output())
                for leaf in leaves
            ),
            frozenset(type_.size for node in nodes for type_ in node.types),
        )
        if not probe.is_small(self.sizes):
            names = ", ".join(repr(leaf.label) for leaf in leaves if not leaf.fixed)
            raise UnsupportedError(
                f"an input that must be known while compiling depends on the values in {names},"
                f" by way of an array of more than {_LARGEST} elements"
            )
        found = np.array(probe(self.arguments, self.sizes))
        self.guards[value] = ContentGuard(probe, found.shape, found.tobytes())
        return found
