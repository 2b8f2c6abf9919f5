"""Try each node's converter on the sizes that were traced, to learn whether it refuses."""

from typing import Any

from torch.fx import GraphModule, Node

from treadle import UnsupportedError
from treadle.ir import DType, Index, Input, TensorType
from treadle.plugins.torch._describe import (
    attribute,
    depends_on_data,
    describe,
    example,
    is_integer,
    is_size,
    named,
    step,
    traced,
)
from treadle.plugins.torch._numbers import as_index
from treadle.plugins.torch._steps import Builder, Converters


def _extent(extent: Any) -> int | str:
    return named(extent) if depends_on_data(extent) else example(extent)


class Trial:
    """Most nodes are tried by themselves, once for all layers that are alike.

    A result whose size the data decides is kept for the nodes that read it. What a converter can
    do with such a size depends on where it comes from, and on what has been asserted of it.
    """

    def __init__(self, converters: Converters) -> None:
        self._builder = Builder(converters)
        self._kept: dict[Node, Any] = {}
        self._tried: dict[str, str | None] = {}

    def refusal(self, node: Node) -> str | None:
        """Why the node cannot be compiled, or None if it can. Nodes must come in their order."""
        places = {source: str(k) for k, source in enumerate(node.all_input_nodes)}
        try:
            trial = step(node, _extent, places.__getitem__)
            self._builder.values = {name: self._value(source) for source, name in places.items()}
        except UnsupportedError as error:
            return str(error)
        is_kept = depends_on_data(traced(node))
        is_alone = not is_kept and not any(source in self._kept for source in places)
        key = repr((trial, self._builder.values)) if is_alone else node.name
        if key not in self._tried:
            try:
                made = self._builder.build(trial)
            except UnsupportedError as error:
                self._tried[key] = str(error)
            else:
                self._tried[key] = None
                if is_kept:
                    self._kept[node] = made
        return self._tried[key]

    def _value(self, node: Node) -> Any:
        if node in self._kept:
            return self._kept[node]
        if isinstance(attribute(node), GraphModule):
            self._kept[node] = self._builder.build(step(node, _extent))
        elif depends_on_data(traced(node)):
            self._kept[node] = self._stand_in(traced(node), signed=not is_size(node))
        else:
            return self._stand_in(traced(node))
        return self._kept[node]

    def _stand_in(self, value: Any, *, signed: bool = True) -> Any:
        """What a converter would get for this result of a node."""
        if value is None:
            return None
        if is_integer(value):
            return self._index(_extent(value), signed=signed)
        if isinstance(value, list | tuple):
            return [*map(self._stand_in, value)]
        tensor = describe(value, _extent)
        shape = tuple(self._index(extent, signed=False) for extent in tensor.shape)
        return Input(TensorType(tensor.dtype, shape)).output()

    def _index(self, extent: int | str, *, signed: bool) -> Index:
        if isinstance(extent, int):
            return extent
        if extent not in self._builder.extents:
            number = Input(TensorType(DType.INT64, ())).output()
            self._builder.extents[extent] = as_index(number, signed=signed)
        return self._builder.extents[extent]
