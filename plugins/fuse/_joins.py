"""Hand a concatenation of very many arguments, or slices of them, to NumPy on a CPU.

A kernel has code for each part, so hundreds of parts would compile for seconds. They would also
pass through a tree of kernels, where NumPy copies each one once.
"""

from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle import IRError, ops
from treadle.ir import (
    Array,
    DeviceClass,
    Graph,
    HostCall,
    Input,
    Least,
    Node,
    TensorType,
    Value,
    axes_of,
    flatten,
    nonnegative,
    stride,
    subexpressions,
    substitute,
)
from treadle.pipeline import Context
from treadle.schedule import Element

_LEAST_SIZE = 1 << 16  # elements. Less is likely to be in a loop that is better off as one kernel.


@attrs.frozen
class HostJoin(HostCall):
    """`ops.Concat` of strided views, by NumPy."""

    name: ClassVar[str] = "host_join"
    _may_keep_arrays: ClassVar[bool] = False

    sources: tuple[Value, ...]
    result: TensorType
    axis: int
    parts: tuple[tuple[int, ...], ...]
    """For each part, the number of its source. Unless it is all of that, there follow its length
    along the axis, and its offset and strides in bytes. Empty if the sources are the parts."""

    def infer(self) -> tuple[TensorType, ...]:
        if any(source.dtype is not self.result.dtype for source in self.sources):
            raise IRError(f"the sources of a host_join must be of {self.result.dtype}")
        return (self.result,)

    def compute_into(self, results: Sequence[Array], operands: Sequence[Array]) -> None:
        (result,), axis = results, self.axis
        before, after = result.shape[:axis], result.shape[axis + 1 :]

        def part(number: int, length: int = -1, offset: int = 0, *strides: int) -> Array:
            if not strides:
                return operands[number].reshape(*before, -1, *after)
            shape = (*before, length, *after)
            return np.ndarray(shape, result.dtype, operands[number], offset, strides)

        if result.size:
            parts = [part(*fields) for fields in self.parts] if self.parts else operands
            np.concatenate(parts, axis, out=result)


def join_on_host(graph: Graph, context: Context, max_parts: int) -> Graph:
    def rewrite(node: Node) -> Value | None:
        if not isinstance(node, ops.Concat):
            return None
        if _has_long_offsets(node, max_parts):
            return HostJoin(node.parts, node.types[0], node.axis, ()).output()
        if len(node.parts) <= max_parts or nonnegative(_LEAST_SIZE - node.types[0].size):
            return None
        found = [_as_strided(part, node.axis) for part in node.parts]
        if 2 * sum(isinstance(source.node, Input) for source, _ in found) <= len(found):
            return None  # most parts are computed, which a kernel can do as it joins them
        if all(source is part for (source, _), part in zip(found, node.parts, strict=True)):
            return HostJoin(node.parts, node.types[0], node.axis, ()).output()
        numbers = {source: k for k, source in enumerate(dict.fromkeys(s for s, _ in found))}
        parts = tuple((numbers[source], *layout) for source, layout in found)
        return HostJoin(tuple(numbers), node.types[0], node.axis, parts).output()

    joins = (node for node in graph.nodes if isinstance(node, ops.Concat))
    has_many = any(len(n.parts) > max_parts or _has_long_offsets(n, max_parts) for n in joins)
    is_cpu = context.traits.device_class is DeviceClass.CPU
    return graph.rewrite(rewrite) if has_many and is_cpu else graph


def _has_long_offsets(join: ops.Concat, max_parts: int) -> bool:
    """Whether the parts' offsets are sums of very many minima, which are slow to reason about.

    Each slice of a symbolic axis adds up to two, because the axis may end inside or before it.
    """
    length = join.types[0].shape[join.axis]
    return sum(isinstance(part, Least) for part in subexpressions(length)) > max_parts // 2


def _as_strided(part: Value, axis: int) -> tuple[Value, tuple[int, ...]]:
    """What the part is a view of, with its layout as in `HostJoin.parts`. At worst, the part."""
    axes = axes_of(part.shape)
    source, indices, _ = Element(part, tuple(var + 0 for var in axes)).skip_views()
    offset = flatten(indices, source.shape)
    if source.type.size == part.type.size and offset == flatten(axes, part.shape):
        return source, ()
    steps = [substitute(offset, dict.fromkeys(axes, 0)), *(stride(offset, var) for var in axes)]
    in_bytes = [step * part.dtype.itemsize for step in steps if isinstance(step, int)]
    if isinstance(length := part.shape[axis], int) and length and len(in_bytes) == len(steps):
        return source, (length, *in_bytes)
    return part, ()
