"""List the reads and writes of a carried array in one trip, and ask whether two trips meet."""

from collections.abc import Iterator, Sequence

import attrs

from treadle.ir import (
    DType,
    Gather,
    Index,
    Loop,
    Map,
    Scatter,
    Shape,
    Size,
    Update,
    Var,
    View,
    flatten,
    nonnegative,
    sizes_in,
    substitute,
)
from treadle.plugins.loops._dependence._accumulators import FOLDS, Accumulation, accumulation
from treadle.plugins.loops._dependence._flow import Flow
from treadle.plugins.loops._dependence._solver import Facts, is_possible


@attrs.frozen(eq=False)
class Access:
    """The elements at `indices`, for all values of the trip's own sizes at which `facts` hold."""

    flow: Flow
    version: Flow
    """The state of the array that it reads, or that it writes into."""
    indices: tuple[Index, ...] | None = None
    """None if they may be any."""
    shape: Shape = ()
    facts: Facts = ()
    is_write: bool = False
    accumulates: Accumulation | None = None
    """For a write such as `a[i] += x`, whose own read is not listed."""


def accesses_of(first: Flow, use: Flow, dtype: DType) -> list[Access] | None:
    """Those of the array that enters as `first`. None unless `use` gets it back after writes."""
    versions: dict[Flow, None] = {}
    pending = [use.operands[0]]
    while pending:
        if (flow := pending.pop()) not in versions:
            versions[flow] = None
            if flow is not first and not _earlier(flow):
                return None
            pending += _earlier(flow)
    found, folded = [], set[Flow]()
    for flow in versions:
        if isinstance(node := flow.node, Update | Scatter):
            olds = [user for user in flow.operands[0].users if _reads_target(user, flow)]
            how = _accumulation(flow, olds, dtype)
            folded.update(olds if how else ())
            write = Access(flow, flow.operands[0], is_write=True, accumulates=how)
            found.append(_located(write, node, ()) if isinstance(node, Update) else write)
    for version in versions:
        for user in dict.fromkeys(version.users):
            passes = _earlier(user).count(version) if user in versions else 0
            if user is use or user in folded or passes == user.operands.count(version):
                continue
            read, view = Access(user, version), user.node
            found.append(_located(read, view, view.mask) if isinstance(view, View) else read)
    return found


def _earlier(flow: Flow) -> list[Flow]:
    """The states of an array of which this one is the next."""
    node = flow.node
    if isinstance(node, Update | Scatter) or (isinstance(node, View) and node.is_reshape):
        return flow.operands[:1]
    return [] if isinstance(node, Map) else flow.alternatives


def _located(access: Access, node: View | Update, mask: Facts) -> Access:
    """Sizes stand for the axes, since their extents may differ from trip to trip."""
    places: dict[Var, Index] = {axis: 0 if axis.extent == 1 else Size() for axis in node.axes}
    ranges = (axis.extent - 1 - place for axis, place in places.items())
    return attrs.evolve(
        access,
        indices=tuple(substitute(index, places) for index in node.indices),
        shape=node.inputs[0].shape,
        facts=(*access.flow.facts, *ranges, *(substitute(index, places) for index in mask)),
    )


def _reads_target(read: Flow, write: Flow) -> bool:
    match read.node, write.node:
        case View(_, axes, indices, ()), Update() as update:
            return (axes, indices) == (update.axes, update.indices)
        case Gather(_, indices, axis), Scatter() as scatter if scatter.op is None:
            is_one = indices.type.size == 1 and axis == scatter.axis == 0
            return is_one and _unshaped(read.operands[1]).equals(_unshaped(write.operands[1]))
    return False


def _unshaped(flow: Flow) -> Flow:
    while isinstance(flow.node, View) and flow.node.is_reshape:
        flow = flow.operands[0]
    return flow


def _accumulation(write: Flow, olds: Sequence[Flow], dtype: DType) -> Accumulation | None:
    use, new = write, write.operands[-1]
    if isinstance(write.node, Scatter):
        if write.node.op is not None:
            return Accumulation(write.node.op) if write.node.op in FOLDS else None
        while new is not _unshaped(new) and len(new.users) == 1:
            use, new = new, new.operands[0]
    how = accumulation(olds, use, new, dtype) if olds else None
    return how if how and how.op else None


def may_meet(loop: Loop, earlier: Access, later: Access, known: Facts) -> bool:
    """Whether an access of one trip may touch an element that another does in a later trip."""
    if earlier.indices is None or later.indices is None:
        return True
    pairs = list(zip(earlier.indices, later.indices, strict=False))
    if earlier.shape != later.shape:
        pairs = [(flatten(earlier.indices, earlier.shape), flatten(later.indices, later.shape))]
    shared = frozenset(loop.body.sizes) - {loop.counter}
    following = loop.counter + 1 + Size("distance")
    own = {size for index in (*later.indices, *later.facts) for size in sizes_in(index)} - shared
    renamed: dict[Size, Index] = {size: Size() for size in own} | {loop.counter: following}
    gaps = [first - substitute(second, renamed) for first, second in pairs]
    if any(nonnegative(gap - 1) or nonnegative(-gap - 1) for gap in gaps):
        return False
    facts = [*known, *earlier.facts, *(substitute(fact, renamed) for fact in later.facts)]
    if loop.trips is not None:
        facts.append(loop.trips - 1 - following)
    return is_possible((*facts, *gaps, *(-gap for gap in gaps)))


def conflicts(
    loop: Loop, accesses: Sequence[Access], known: Facts
) -> Iterator[tuple[Access, Access]]:
    """Each two that may meet, if one is a write. The first is that of the earlier trip."""
    for earlier in accesses:
        for later in accesses:
            if (earlier.is_write or later.is_write) and may_meet(loop, earlier, later, known):
                yield earlier, later
