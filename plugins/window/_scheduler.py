"""Accept a reduction over a small sliding window, or a depthwise convolution."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import (
    Buffer,
    Gather,
    Graph,
    Index,
    IndexValue,
    Kernel,
    KernelBuilder,
    Literal,
    Map,
    Op,
    Reduce,
    State,
    Traits,
    Value,
    apply,
    flatten,
    product,
    stride,
    unflatten,
    variables,
)
from treadle.ops import Convolution
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.window._stencil import Stencil
from treadle.schedule import Elements, Group

_LONGEST = 1024  # elements of a window that one accumulator may add in a row


@attrs.frozen
class SlidingWindow(Scheduler):
    """Each result is one lane's work, and vectors run along the last axis: best, the channels."""

    name: ClassVar[str] = "window"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        match [*group.opaque, *group.reductions]:
            case [Convolution() as node] if node.is_depthwise:
                shared = _computes_from_arrays(group, node.inputs)
            case [Reduce() as node] if _slides(group, node):
                views = (e.value for e in group.domains[0].elements if _overlaps(e.value, node))
                shared = _computes_from_arrays(group, list(views))
            case _:
                return "it is not one pooling or depthwise convolution with elementwise ops"
        if shared:
            return "an operand would be computed again for each window"
        return group.epilogue_refusal(node)

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        node = (group.opaque or group.reductions)[0]
        if isinstance(node, Convolution):
            yield _depthwise(group, node, traits)
        else:
            assert isinstance(node, Reduce)
            yield [_pooling(group, node).kernel(traits)]


def _slides(group: Group, node: Reduce) -> bool:
    """Whether some index of an input moves with both a kept axis and a reduced one."""
    if not isinstance(node.length, int) or not 1 < node.length <= _LONGEST:
        return False
    domain = group.domains[0]
    reduced = {domain.dimensions[axis] for axis in node.axes}
    kept = set(domain.dimensions) - reduced
    reads = [e for e in domain.elements if e.value in group.sources]
    # A short run that ends an index is a row of a reshaped array, which suits vectors better.
    is_row = any(stride(offset, var) == 1 for offset in group.offsets(domain) for var in reduced)
    if is_row and len(node.axes) == 1 and not any(read.mask for read in reads):
        return False
    used = (variables(index) for read in reads for index in read.indices)
    return any(moving & reduced and moving & kept for moving in used)


def _overlaps(value: Value, node: Reduce) -> bool:
    """Whether the value is an array that the windows slide over."""
    return value.shape != node.operands[0].shape


def _computes_from_arrays(group: Group, values: Sequence[Value]) -> bool:
    nodes = Graph(group.graph.inputs, tuple(values)).nodes
    return any(isinstance(node, Map | Gather) and node.types[0].shape for node in nodes)


def _pooling(group: Group, node: Reduce) -> Stencil:
    shape = node.operands[0].shape
    window = tuple(shape[axis] for axis in node.axes)

    def absorb(
        builder: KernelBuilder, state: State, at: Sequence[Index], tap: Sequence[Index]
    ) -> State:
        kept, taps, elements = iter(at), iter(tap), Elements(builder, group.sources)
        indices = tuple(next(taps if axis in node.axes else kept) for axis in range(len(shape)))
        operands = tuple(elements.get(value, indices) for value in node.operands)
        position = IndexValue(flatten(tuple(tap), window))
        return node.reducer.combine(state, node.reducer.lift(operands, position))

    return Stencil(group, node, window, node.identity, absorb, node.reducer.finish)


def _depthwise(group: Group, node: Convolution, traits: Traits) -> list[Kernel]:
    """One kernel puts the features of the weights last, and the next slides them."""
    features, _, *window = node.weights.shape
    dtype, wide = node.weights.dtype, node.weights.dtype.accumulator
    patches, copies = ops.slide(node.pixels, node.windows, 1), features // node.groups
    packed, packer = Buffer(wide, (*window, features), label="packed"), KernelBuilder("pack")
    feature = packer.group(features)
    with packer.loop(product(window)) as number:
        taps = unflatten(number, window)
        weight = Elements(packer, group.sources).get(node.weights, (feature, 0, *taps))
        packer.store(packed[*taps, feature], weight.cast(wide))

    def absorb(
        builder: KernelBuilder, state: State, at: Sequence[Index], tap: Sequence[Index]
    ) -> State:
        *place, channel = at if node.channels_last else (at[0], *at[2:], at[1])
        pixel = Elements(builder, group.sources).get(patches, (*place, *tap, channel // copies))
        return (apply(Op.FMA, pixel.cast(wide), builder.load(packed[*tap, channel]), state[0]),)

    identity = (Literal(0, wide),)
    stencil = Stencil(group, node, tuple(window), identity, absorb, lambda s: (s[0].cast(dtype),))
    return [packer.finish(), stencil.kernel(traits)]
