"""Schedule binary searches. On a CPU a batch of them takes each step together.

One search must wait for each load before the next, and those of a batch do not wait for each other.
"""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import (
    Assign,
    DeviceClass,
    DType,
    Gather,
    Graph,
    IndexValue,
    Kernel,
    KernelBuilder,
    Let,
    Map,
    Op,
    Temp,
    Traits,
    apply,
    ceil_div,
    unflatten,
)
from treadle.ops import BinarySearch
from treadle.pipeline import Candidate, Scheduler
from treadle.schedule import Elements, Group, vector_loop

_BATCH = 256  # keys in a CPU group
_THREADS = 128


@attrs.frozen
class Searching(Scheduler):
    """A binary search for many keys, with the keys' producers and its epilogue."""

    name: ClassVar[str] = "search"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or len(group.opaque) != 1:
            return "it is not one op with elementwise producers and an epilogue"
        if not isinstance(node := group.opaque[0], BinarySearch):
            return "it is not a search"
        if node.keys.type.size == 0 or node.table.type.size == 0:
            return "it has no keys or no table"
        if any(isinstance(n, Map | Gather) for n in Graph(group.graph.inputs, (node.table,)).nodes):
            return "its table would be computed again in each step"
        return group.epilogue_refusal(node)

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        assert isinstance(node, BinarySearch)
        yield [_kernel(group, node, traits)]


def _kernel(group: Group, node: BinarySearch, traits: Traits) -> Kernel:
    builder, shape, count = KernelBuilder("search"), node.keys.shape, node.keys.type.size
    if traits.device_class is DeviceClass.GPU:
        batch, lanes, threads = 1, 1, min(_THREADS, traits.max_threads)
    else:
        batch, lanes, threads = _BATCH, traits.lanes(DType.INT64), 1
    first = (
        builder.group(ceil_div(count, batch * threads)) * threads + builder.thread(threads)
    ) * batch
    keys = builder.private(node.keys.dtype, [batch], "keys")
    lows = builder.private(DType.INT64, [batch], "lows")
    with vector_loop(builder, batch, lanes, stop=count - first) as k:
        key = Elements(builder, group.sources).get(node.keys, unflatten(first + k, shape))
        builder.store(keys[k,], key)
        builder.store(lows[k,], 0)
    # Each answer lies from `low` to `low + span`.
    (length,), span, goes_on = node.table.shape, Temp(DType.INT64), Temp(DType.BOOL)
    builder.emit(Let(span, IndexValue(length)), Let(goes_on, span > 0))
    with builder.loop_while(goes_on):
        step = builder.let(span - apply(Op.SHR, span, 1))
        with builder.loop(batch, stop=count - first) as k:
            low, key = builder.load(lows[k,]), builder.load(keys[k,])
            place = builder.index(low + (step - 1), length)
            probe = Elements(builder, group.sources).get(node.table, (place,))
            passes = probe <= key if node.or_equal else probe < key
            builder.store(lows[k,], low + (-passes.cast(DType.INT64) & step))
        builder.emit(Assign(span, span - step), Assign(goes_on, span > 0))
    with vector_loop(builder, batch, lanes, stop=count - first) as k:
        group.store_epilogue(builder, node, unflatten(first + k, shape), [builder.load(lows[k,])])
    return builder.finish()
