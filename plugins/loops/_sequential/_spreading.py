"""Spread the independent trips of a loop over the grid of a kernel.

Each thread takes a *share*: a run of consecutive trips. It has scratch arrays of its own, and
partial results for the loop's reductions, which a last kernel joins in the order of the trips. The
shares depend only on the shapes, so the result does not depend on the number of threads.
"""

import math
from collections.abc import Mapping, Sequence

import attrs

from treadle.ir import (
    Access,
    Assign,
    Block,
    Buffer,
    DType,
    Expr,
    For,
    Holds,
    If,
    Index,
    KernelBuilder,
    Literal,
    Op,
    Space,
    Statement,
    StopIfFailed,
    Store,
    Temp,
    Var,
    apply,
    below,
    branch,
    ceil_div,
    instantiate,
    map_accesses,
    map_statements,
    maximum,
    statements,
    variables,
    written_buffers,
)
from treadle.ops import Fold
from treadle.plugins.loops._dependence._carried import Carried, Role
from treadle.plugins.loops._sequential._code import Code, Place
from treadle.plugins.loops._sequential._failures import (
    kinds_of_failure,
    raising,
    with_noted_failures,
)
from treadle.plugins.loops._sequential._lanes import in_lanes
from treadle.plugins.loops._sequential._limits import APART, THREADED_STEPS, RefusalError

_SHARE_STEPS = THREADED_STEPS // 4  # as in a group of an elementwise kernel
_FEW_TRIPS = 16  # too few to keep a CPU's threads evenly busy
_CPU_SHARES, _GPU_SHARES = 256, 16384  # each costs memory, and a step of the last kernel
_SHARES_WITH_SCRATCH = 16
_MOST_SCRATCH = 1 << 20  # bytes of an array in one trip. To fill more is worth a launch
_GPU_THREADS = 64
_LANE_TRIPS = 16  # a share of more trips has a multiple of these, so that its vectors are full


@attrs.frozen
class Spread:
    """The body of the kernel that runs the shares, and the statements that join their results."""

    groups: tuple[Var, ...]
    threads: tuple[Var, ...]
    body: Block
    join: Block
    most_steps: Index
    """A bound on the work of one thread."""


def spread(code: Code, block: Block, loop: For) -> Spread:
    """`block` holds `loop`, and besides it only tests that any number of threads may repeat."""
    counted, builder = code.counted[loop.var], KernelBuilder()
    pairs = list(zip(counted.state, code.limits.roles(counted.node), strict=True))
    results = {
        home: carried
        for home, carried in pairs
        if isinstance(home, Temp) and carried.role in (Role.REDUCTION, Role.LAST)
    }
    shared = {home.buffer for home, _ in pairs if isinstance(home, Place)}
    scratch = [
        b for b in _in_order_of_use(loop.body) if b.space is Space.GLOBAL and b not in shared
    ]
    if any(isinstance(b.size, int) and b.size * b.dtype.itemsize > _MOST_SCRATCH for b in scratch):
        raise RefusalError("each thread would need a copy of a large array")
    nest = [loop] if results else _perfect_nest(code, loop)
    trips = [maximum(one.var.extent, 0) for one in nest]
    length = _share_length(code, nest, has_scratch=bool(scratch))
    shape = (*trips[:-1], ceil_div(trips[-1], length))
    share = [builder.group(extent) for extent in shape[:-1]]
    threads = _GPU_THREADS if code.limits.on_gpu else 1
    share.append(builder.group(ceil_div(shape[-1], threads)) * threads + builder.thread(threads))

    body = map_statements(block, lambda one: _narrowed(code, one, nest, share, length))
    body = in_lanes(code, _with_own_scratch(body, scratch, shape, share))
    partials = {home: Buffer(home.dtype, shape, label="partial") for home in results}
    starts = tuple(Assign(home, _start(home, carried)) for home, carried in results.items())
    ends = tuple(Store(partials[home][tuple(share)], home) for home in results)
    notes = Buffer(DType.INT32, shape, label="failed") if len(kinds_of_failure(body)) > 1 else None
    join = _join(body, shape, results, partials, notes)
    if notes:
        body = with_noted_failures(body, notes[tuple(share)])
    body = branch(Holds(below(share[-1], shape[-1])), (*starts, *body, *ends))
    grid = builder.finish()
    # It may follow a kernel that has failed. A kernel that can stop also gets no barriers.
    needs_stop = notes is not None or code.limits.on_gpu
    body = (StopIfFailed(), *body) if needs_stop else body
    return Spread(
        grid.groups, grid.threads, body, join, length * code.counted[nest[-1].var].most_steps
    )


def _in_order_of_use(block: Block) -> list[Buffer]:
    """The buffers that a block writes."""
    return [*{s.access.buffer: None for s in statements(block) if isinstance(s, Store)}]


def _perfect_nest(code: Code, loop: For) -> list[For]:
    """The loop, and while its trips are too few, the independent loop that does all their work."""
    nest = [loop]
    while code.limits.on_gpu or math.prod(code.counted[one.var].trips for one in nest) < _FEW_TRIPS:
        inner = [s for s in nest[-1].body if written_buffers((s,))]
        while len(inner) == 1 and isinstance(inner[0], If) and not inner[0].otherwise:
            inner = [s for s in inner[0].body if written_buffers((s,))]
        if len(inner) != 1 or not isinstance(only := inner[0], For) or only.var not in code.counted:
            break
        counted = code.counted[only.var]
        roles = {carried.role for carried in code.limits.roles(counted.node)}
        is_bounded = not variables(only.stop or 0) and isinstance(only.var.extent, int)
        # With two kinds of failure, a test after the inner loop could overtake one inside it.
        is_plain = roles.issubset(APART)
        others = tuple(s for s in nest[-1].body if s is not only)
        if not (is_bounded and is_plain) or kinds_of_failure(others):
            break
        nest.append(only)
    return nest


def _share_length(code: Code, nest: Sequence[For], *, has_scratch: bool) -> Index:
    """How many trips of the innermost loop of the nest make one share."""
    trips, outer = nest[-1].var.extent, math.prod(code.counted[one.var].trips for one in nest[:-1])
    if code.limits.on_gpu:
        least, most = 1, _CPU_SHARES if has_scratch else _GPU_SHARES
    else:
        least = ceil_div(_SHARE_STEPS, code.counted[nest[-1].var].steps)
        most = _SHARES_WITH_SCRATCH if has_scratch else _CPU_SHARES
    if not isinstance(trips, int):
        return maximum(ceil_div(trips, ceil_div(most, outer)), least) if has_scratch else least
    length = max(least, ceil_div(trips, ceil_div(most, outer)))
    return ceil_div(length, _LANE_TRIPS) * _LANE_TRIPS if length > _LANE_TRIPS // 2 else length


def _narrowed(
    code: Code, loop: Statement, nest: Sequence[For], share: Sequence[Index], length: Index
) -> Block:
    """The statement, with only the trips of one share if it is a loop of the nest."""
    counters = [one.var for one in nest]
    if not isinstance(loop, For) or loop.var not in counters:
        return (loop,)
    stop = loop.var.extent if loop.stop is None else loop.stop
    if loop.var != counters[-1]:
        trip = share[counters.index(loop.var)]
        return branch(Holds(below(trip, stop)), instantiate(loop.body, {loop.var: trip}))
    first, step = share[-1] * length, Var(length)
    code.counted[step] = code.counted[loop.var]
    return (For(step, instantiate(loop.body, {loop.var: first + step}), stop=stop - first),)


def _with_own_scratch(
    block: Block, scratch: Sequence[Buffer], shape: Sequence[Index], share: Sequence[Index]
) -> Block:
    copies = {buffer: attrs.evolve(buffer, shape=(*shape, *buffer.shape)) for buffer in scratch}

    def own(access: Access) -> Access:
        if access.buffer not in copies:
            return access
        return attrs.evolve(access, buffer=copies[access.buffer], indices=(*share, *access.indices))

    return map_statements(block, lambda s: [map_accesses(s, own)]) if scratch else block


def _start(variable: Temp, carried: Carried) -> Expr:
    """What a share starts from. An extreme may as well count the first value again."""
    if carried.op in (None, Op.MIN, Op.MAX):
        return variable
    assert carried.op is not None
    if carried.op is Op.ADD and variable.dtype.kind == "f":
        return Literal(-0.0, variable.dtype)  # which keeps the sign of a sum of zeros
    if carried.op in (Op.ADD, Op.MUL):
        return Literal(carried.op is Op.MUL, variable.dtype)
    return Fold(carried.op).identity([variable.dtype])[0]


def _joined(old: Expr, new: Expr, carried: Carried) -> Expr:
    if carried.op is None:
        return new
    if carried.compares:
        return apply(Op.SELECT, new < old if carried.op is Op.MIN else old < new, new, old)
    return apply(carried.op, old, new)


def _join(
    body: Block,
    shape: Sequence[Index],
    results: Mapping[Temp, Carried],
    partials: Mapping[Temp, Buffer],
    notes: Buffer | None,
) -> Block:
    if not results and not notes:
        return ()
    builder, share = KernelBuilder(), tuple(map(Var, shape))
    at = tuple(var + 0 for var in share)
    if notes:
        builder.emit(*raising(body, builder.load(notes[at])))
    for variable, carried in results.items():
        partial = builder.load(partials[variable][at])
        builder.emit(Assign(variable, _joined(variable, partial, carried)))
    block = builder.finish().body
    for var in reversed(share):
        block = (For(var, block),)
    return (StopIfFailed(), *block) if notes else block
