"""The arithmetic and the memory traffic that a graph asks for, however it is scheduled."""

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping

import attrs

from treadle.ir import (
    Composite,
    Gather,
    Graph,
    Index,
    Map,
    Node,
    Op,
    Reduce,
    Scan,
    Size,
    Value,
    View,
    evaluate_index,
    fixed_values,
)
from treadle.ops import Fourier, MatMul


@attrs.frozen
class Work:
    """What one run does. Ops on weights alone are left out, since they run on load."""

    products: int
    """The floating-point operations of matrix products and convolutions: two for each term."""
    others: int
    """One for each float that is mapped, reduced or scanned, be it by `add` or by `exp`."""
    read: int
    written: int


def count_work(graph: Graph, sizes: Mapping[Size, int]) -> Work:
    """Each byte of the inputs and outputs counts once, and nothing between them does."""

    def number(index: Index) -> int:
        return int(evaluate_index(index, sizes))

    products = others = 0
    for node in _arithmetic(graph):
        match node:
            case MatMul(left) if left.dtype.kind == "f":
                products += 2 * number(node.types[0].size * left.shape[-1])
            case Fourier():  # the customary count, which is that of radix 2
                others += round(5 * number(node.real.type.size) * math.log2(node.length))
            case Map() | Reduce() | Scan() if node.operands[-1].dtype.kind == "f":
                others += number(node.operands[0].type.size)
    # A slice, or a look-up in a table, reads only as many elements as it gives.
    wanted: dict[Value, int] = collections.defaultdict(int)
    for value in graph.outputs:
        wanted[value] = number(value.type.size)
    for node in reversed(graph.nodes):
        for value in node.inputs:
            picks = isinstance(node, View) or (isinstance(node, Gather) and value is node.table)
            whole = number(value.type.size)
            wanted[value] = min(whole, wanted[value] + (wanted[node.output()] if picks else whole))
    read = sum(wanted[value] * value.dtype.itemsize for value in graph.inputs)
    written = sum(number(value.type.size) * value.dtype.itemsize for value in graph.outputs)
    return Work(products, others, read, written)


def _arithmetic(graph: Graph) -> Iterator[Node]:
    """The nodes that a call computes, with composites opened as far as their matrix products."""
    fixed = fixed_values(graph)
    pending = [node for node in graph.nodes if not fixed.issuperset(node.outputs)]
    while pending:
        node = pending.pop()
        if isinstance(node, Composite) and not isinstance(node, MatMul | Fourier):
            with contextlib.suppress(NotImplementedError):  # only a scheduler knows such an op
                pending += Graph(node.inputs, tuple(node.decompose())).nodes
        elif not (isinstance(node, Map) and (node.target or node.op is Op.SELECT)):
            yield node
