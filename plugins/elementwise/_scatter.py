"""Schedule a scatter: apply the updates to the base, or to a copy of it.

Updates can meet only if they agree on every axis but the scattered one. Each such column belongs
to one thread, which applies its updates in order, so nothing is atomic and the work is linear.
Sums of integers may go in any order, so threads share the counting of a histogram.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

import attrs

from treadle.ir import (
    Access,
    Buffer,
    DeviceClass,
    DType,
    Expr,
    Graph,
    Index,
    Kernel,
    KernelBuilder,
    Map,
    Op,
    Scatter,
    Traits,
    Update,
    Value,
    apply,
    at_least,
    below,
    ceil_div,
    product,
    tile_size,
    unflatten,
)
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.elementwise._elementwise import fill
from treadle.plugins.elementwise._update import (
    chain_refusal,
    inherited_input,
    reads,
    update_kernels,
)
from treadle.schedule import Elements, Group, vector_loop

_ROW_BLOCK = 16  # rows in a CPU group
_NEIGHBOUR_BLOCK = 64  # if they are neighbours: a few cache lines, which memory delivers as a run
_CHUNK = 1024  # elements of a slice in a CPU group: more repay claiming it, fewer balance better
_LONG_SLICE = 256  # elements. In a shorter one, a masked tail costs more than wide vectors save
_BATCH = 64  # steps. Their vector code and their scalar code then overlap in the processor.
_PART = 32768  # steps that one thread counts
_FEW_BINS = _PART // 32  # with more, to add up the threads' bins would take a notable share
_COPIES = 4  # of a thread's bins. Steps take turns, so that one need not wait for the last.
_THREADS = 128


@attrs.frozen
class OrderedScatter(Scheduler):
    """A scatter or an update, in place if it can be, with the producers of its operands fused."""

    name: ClassVar[str] = "scatter"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        kinds = [type(node) for node in group.opaque]
        is_chain = {*kinds} == {Update} and traits.device_class is DeviceClass.CPU
        if group.reductions or not (kinds in ([Scatter], [Update]) or is_chain):
            return "it is not one scatter or update with elementwise producers"
        if group.graph.outputs != group.opaque[-1].outputs:
            return "a scatter or an update takes no epilogue and has no other outputs"
        return chain_refusal(group, _updates(group)) if len(kinds) > 1 else None

    def inherits(self, group: Group) -> Mapping[Value, Value]:
        node = group.opaque[0]
        assert isinstance(node, Scatter | Update)
        source = inherited_input(group, node)
        return {group.graph.outputs[0]: source} if source else {}

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        if updates := _updates(group):
            yield update_kernels(group, updates, traits)
            return
        (node,) = group.opaque
        assert isinstance(node, Scatter)
        source, buffers = inherited_input(group, node), dict(group.sources)
        kernels = [] if source else fill(group, group.results[node.output()], node.base, traits)
        for operand in dict.fromkeys((node.indices, node.updates)):
            if reads(group, operand, source):  # which must happen before any of it is overwritten
                buffers[operand] = Buffer(operand.dtype, operand.shape, label="aside")
                kernels += fill(group, buffers[operand], operand, traits)
        if node.updates.type.size != 0:
            kernels += _Updates(group, node, buffers, KernelBuilder("scatter")).kernels(traits)
        yield kernels


def _updates(group: Group) -> list[Update]:
    return [node for node in group.opaque if isinstance(node, Update)]


@attrs.frozen
class _Updates:
    """The updates as (row, step, column). A row and a step pick an index and a whole slice."""

    group: Group
    node: Scatter
    sources: Mapping[Value, Buffer]
    builder: KernelBuilder

    @property
    def _rows(self) -> tuple[Index, ...]:
        shape, axis = self.node.indices.shape, self.node.axis
        return shape[:axis] + shape[axis + 1 :]

    @property
    def _slice(self) -> tuple[Index, ...]:
        return self.node.updates.shape[len(self.node.indices.shape) :]

    def kernels(self, traits: Traits) -> list[Kernel]:
        node, steps = self.node, self.node.updates.shape[self.node.axis]
        is_along_rows = node.axis == len(node.updates.shape) - 1  # single elements, in a row
        is_short = isinstance(steps, int) and steps < _BATCH
        is_sum = node.op is Op.ADD and node.base.dtype in (DType.INT32, DType.UINT32)
        if traits.device_class is DeviceClass.GPU and is_sum and len(node.base.shape) == 1:
            return [self._atomically(traits)]
        if traits.device_class is DeviceClass.GPU or is_short or not is_along_rows:
            return [self._across_rows(traits)]
        bins = node.base.type.size
        counts = node.op is Op.ADD and node.base.dtype.kind in "iu" and len(node.base.shape) == 1
        is_long = not isinstance(steps, int) or steps > _PART
        if counts and is_long and isinstance(bins, int) and 0 < bins <= _FEW_BINS:
            return self._in_parts(traits)
        return [self._along_rows(traits)]

    def _across_rows(self, traits: Traits) -> Kernel:
        builder, rows, width = self.builder, product(self._rows), product(self._slice)
        steps = self.node.updates.shape[self.node.axis]
        if traits.device_class is DeviceClass.GPU:
            most = min(_THREADS, traits.max_threads)
            across = tile_size(width, most)
            down = tile_size(rows, most // across)
            row = builder.group(ceil_div(rows, down)) * down + builder.thread(down)
            column = builder.group(ceil_div(width, across)) * across + builder.thread(across)
            with builder.when(below(row, rows) + below(column, width)), builder.loop(steps) as step:
                self._apply(row, step, self._place(row, step), column)
            return builder.finish()
        are_neighbours = self.node.axis < len(self.node.indices.shape) - 1
        height = tile_size(rows, _NEIGHBOUR_BLOCK if are_neighbours else _ROW_BLOCK)
        chunk = tile_size(width, _CHUNK)
        lanes = tile_size(chunk, self._slice_lanes(traits, chunk))
        top = builder.group(ceil_div(rows, height)) * height
        left = builder.group(ceil_div(width, chunk)) * chunk
        with builder.loop(steps) as step, builder.loop(height, stop=rows - top) as i:
            place = self._place(top + i, step)
            with vector_loop(builder, chunk, lanes, stop=width - left) as j:
                self._apply(top + i, step, place, left + j)
        return builder.finish()

    def _slice_lanes(self, traits: Traits, chunk: int) -> int:
        """A long slice shares one index, so only the types in its updates limit its lanes."""
        if chunk < _LONG_SLICE:
            return self.group.lanes(traits)
        updates = self.node.updates
        producers = Graph(tuple(self.sources), (updates,)).nodes
        values = (updates, *(value for node in producers for value in node.inputs))
        return min(traits.lanes(value.dtype) for value in values if value.shape)

    def _atomically(self, traits: Traits) -> Kernel:
        """A thread for each step. The sum of integers does not depend on their order."""
        builder, node, threads = self.builder, self.node, min(_THREADS, traits.max_threads)
        (steps,), (bins,) = node.updates.shape, node.base.shape
        step = builder.group(ceil_div(steps, threads)) * threads + builder.thread(threads)
        with builder.when(below(step, steps)):
            place, result = self._place(0, step), self.group.results[node.output()]
            with builder.when(at_least(bins, 1)):
                update = Elements(builder, self.sources).get(node.updates, (step,))
                builder.atomic_add(result[place,], update)
        return builder.finish()

    def _along_rows(self, traits: Traits) -> Kernel:
        builder, steps = self.builder, self.node.updates.shape[-1]
        row, result = builder.group(product(self._rows)), self.group.results[self.node.output()]
        self._run(traits, row, 0, steps, lambda _, place: result[self._at(row, place)])
        return builder.finish()

    def _in_parts(self, traits: Traits) -> list[Kernel]:
        """Each thread counts its part of the steps in bins of its own, which are then added up."""
        builder, (steps,), (bins,) = self.builder, self.node.updates.shape, self.node.base.shape
        parts, result = ceil_div(steps, _PART), self.group.results[self.node.output()]
        totals = Buffer(result.dtype, (parts * _COPIES, bins), label="totals")
        part, lanes = builder.group(parts), tile_size(bins, traits.lanes(result.dtype))
        with builder.loop(_COPIES) as copy, vector_loop(builder, bins, lanes) as k:
            builder.store(totals[part * _COPIES + copy, k], 0)
        first = part * _PART
        self._run(traits, 0, first, _PART, lambda j, k: totals[part * _COPIES + j % _COPIES, k])
        adder = KernelBuilder("totals")
        with adder.loop(parts * _COPIES) as each, vector_loop(adder, bins, lanes) as k:
            adder.store(result[k,], adder.load(result[k,]) + adder.load(totals[each, k]))
        return [builder.finish(), adder.finish()]

    def _run(
        self, traits: Traits, row: Index, first: Index, most: Index, at: Callable[..., Access]
    ) -> None:
        """Apply up to `most` steps of a row. Operands that take work are computed in vectors.

        `at(step, place)` gives the element to change, for a step of the current batch.
        """
        builder, node = self.builder, self.node
        left, extent = node.updates.shape[-1] - first, node.base.shape[-1]
        operands = node.indices, node.updates
        batches = {
            operand: builder.private(operand.dtype, [_BATCH], "batch")
            for operand in operands
            if any(isinstance(n, Map) for n in Graph(tuple(self.sources), (operand,)).nodes)
        }
        with builder.loop(ceil_div(most, _BATCH), stop=ceil_div(left, _BATCH)) as number:
            start, stop = first + number * _BATCH, left - number * _BATCH
            with vector_loop(builder, _BATCH, traits.lanes(DType.FLOAT64), stop=stop) as k:
                elements = Elements(builder, self.sources)
                for operand, batch in batches.items():
                    builder.store(batch[k,], elements.get(operand, self._at(row, start + k)))
            with builder.loop(_BATCH, stop=stop) as k:
                elements, here = Elements(builder, self.sources), self._at(row, start + k)
                index, update = (
                    builder.load(batches[v][k,]) if v in batches else elements.get(v, here)
                    for v in operands
                )
                place = builder.index(index, extent)
                with builder.when(at_least(extent, 1)):
                    self._store(at(k, place), update)

    def _at(self, row: Index, middle: Index) -> tuple[Index, ...]:
        others, axis = unflatten(row, self._rows), self.node.axis
        return (*others[:axis], middle, *others[axis:])

    def _place(self, row: Index, step: Index) -> Index:
        node = self.node
        index = Elements(self.builder, self.sources).get(node.indices, self._at(row, step))
        return self.builder.index(index, node.base.shape[node.axis], failure=node.failure)

    def _apply(self, row: Index, step: Index, place: Index, column: Index) -> None:
        builder, node, within = self.builder, self.node, unflatten(column, self._slice)
        # A bad index binds zero, which an empty base does not have either.
        with builder.when(at_least(node.base.shape[node.axis], 1)):
            elements = Elements(builder, self.sources)
            update = elements.get(node.updates, self._at(row, step) + within)
            result = self.group.results[node.output()]
            self._store(result[self._at(row, place) + within], update)

    def _store(self, target: Access, update: Expr) -> None:
        builder, op = self.builder, self.node.op
        builder.store(target, update if op is None else apply(op, builder.load(target), update))
