"""Hand long sorts to NumPy where the device is a CPU. Its vector sorts beat generated code."""

from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle.ir import Array, DeviceClass, Graph, HostCall, Node, TensorType, Value
from treadle.ops import Sort, cast, widen
from treadle.pipeline import Context, GraphPass


@attrs.frozen
class HostSort(HostCall):
    """`ops.Sort`, by NumPy."""

    name: ClassVar[str] = "host_sort"

    source: Value
    axis: int
    positions: bool

    def infer(self) -> tuple[TensorType, ...]:
        return Sort(self.source, self.axis, self.positions).types

    def compute_into(self, results: Sequence[Array], operands: Sequence[Array]) -> None:
        (result,), (source,) = results, operands
        result[...] = self._order(source) if self.positions else source
        if not self.positions:
            result.sort(self.axis)

    def _order(self, source: Array) -> Array:
        """The unstable sort is several times as fast, and gives the same if there is no tie."""
        if source.dtype.kind == "f":
            ordered = np.moveaxis(np.sort(source, self.axis), self.axis, 0)
            if (ordered[:-1] < ordered[1:]).all():
                return np.argsort(source, self.axis)
        return np.argsort(source, self.axis, kind="stable")


@attrs.frozen
class HostSorts(GraphPass):
    """On a CPU, replace each sort of a long axis by a host call of NumPy's."""

    name: ClassVar[str] = "host-sorts"

    def run(self, graph: Graph, context: Context) -> Graph:
        def on_host(node: Node) -> Sequence[Value] | None:
            if not isinstance(node, Sort):
                return None
            result = HostSort(widen(node.source), node.axis, node.positions).output()
            return [cast(result, node.types[0].dtype)]

        return graph if context.traits.device_class is DeviceClass.GPU else graph.rewrite(on_host)
