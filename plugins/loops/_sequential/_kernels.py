"""Put the statements of a region together as one kernel, or as up to three if it takes threads."""

from collections.abc import Sequence

import attrs

from treadle.ir import (
    Block,
    Cond,
    DeviceClass,
    Expr,
    For,
    If,
    Kernel,
    KernelBuilder,
    Loop,
    Size,
    Space,
    Statement,
    Traits,
    Value,
    kernel_bound,
    map_statements,
    nested_nodes,
    nonnegative,
    sizes_in,
    statements,
    terms,
)
from treadle.pipeline import is_race_free, overwritten
from treadle.plugins.loops._sequential._code import Code, Home, Place
from treadle.plugins.loops._sequential._failures import kinds_of_failure
from treadle.plugins.loops._sequential._lanes import in_lanes
from treadle.plugins.loops._sequential._limits import Limits, RefusalError, is_loose
from treadle.plugins.loops._sequential._moves import copy, move, read_scalar
from treadle.plugins.loops._sequential._regions import Body, write_trips
from treadle.plugins.loops._sequential._spreading import spread
from treadle.plugins.loops._sequential._steps import is_scalar
from treadle.plugins.loops._unroll import unrolled
from treadle.plugins.loops._vectorize import vectorized
from treadle.schedule import Group

_MOST_NODES = 4000  # a C compiler's time grows faster than the length of a function
_MOST_ARRAYS = 100  # OpenCL promises room for 128 pointers
_CPU_THREAD_BYTES, _GPU_THREAD_BYTES = 1 << 20, 32 << 10  # of private arrays


@attrs.frozen
class _Parts:
    """The statements of a region, in order. Every kernel starts with the `declarations`."""

    declarations: Block
    copies: Block
    region: Block
    results: Block


def inherited(group: Group) -> dict[Value, Value]:
    """An array that the region writes stays in its memory, unless it is another operand too."""
    (node,) = group.graph.nodes
    starts: Sequence[Value | None] = node.inputs
    if isinstance(node, Cond):
        starts = [_overwritten_operand(node, result) for result in node.outputs]
    pairs = {start: result for result, start in zip(node.outputs, starts, strict=False) if start}
    return {
        result: start
        for start, result in pairs.items()
        if result in group.results and node.inputs.count(start) == 1 and not is_scalar(result)
    }


def _overwritten_operand(node: Cond, result: Value) -> Value | None:
    """The operand of which a branch makes the result in place, if there is one."""
    for body in node.bodies:
        value = body.outputs[result.index]
        while value not in body.inputs:
            if isinstance(value.node, Loop):
                value = value.node.operands[value.index]
            elif bases := [base for base in overwritten(value.node) if base.type == result.type]:
                value = bases[0]
            else:
                break
        if value in body.inputs and value.type == result.type:
            return node.operands[body.inputs.index(value)]
    return None


def write_kernels(group: Group, traits: Traits) -> list[Kernel]:
    (node,) = group.graph.nodes
    if sum(1 for _ in nested_nodes(group.graph)) > _MOST_NODES:
        raise RefusalError("it has too many ops for one kernel")
    assert isinstance(node, Loop | Cond)
    loop = node if isinstance(node, Loop) else None
    if node.binds:
        raise RefusalError("a value that it carries or gives changes its shape")
    code = Code(traits, Limits(traits.device_class is DeviceClass.GPU, loop))
    parts = _write(code, group)
    extents = frozenset().union(*(sizes_in(e) for v in group.graph.inputs for e in v.shape))
    is_heavy = code.usual_steps > code.limits.threaded_steps or code.limits.too_heavy
    if loop and is_heavy and (kernels := _on_threads(code, loop, parts, extents)):
        return kernels
    if code.limits.too_heavy:
        raise RefusalError(code.limits.too_heavy)
    code.limits.check_total(code.most_steps, extents)
    region = in_lanes(code, parts.region)
    return [_kernel(code, parts.declarations + parts.copies + region + parts.results)]


def _write(code: Code, group: Group) -> _Parts:
    (node,) = group.graph.nodes
    targets = {value: Place(buffer, buffer.shape) for value, buffer in group.results.items()}
    homes: dict[Value, Home] = {}
    results: dict[Value, Home] = {}
    for value, buffer in group.sources.items():
        place = Place(buffer, buffer.shape)
        homes[value] = read_scalar(code, place, value.type) if is_scalar(value) else place
    copies: list[Statement] = []
    kept = inherited(group)
    homes.update({start: targets[result] for result, start in kept.items()})
    if isinstance(node, Loop):
        for result, start in zip(node.outputs, node.operands, strict=False):
            if isinstance(home := homes[start], Expr):
                results[result] = code.variable(home)
                continue
            place = targets.get(result) or code.allocate(result.dtype, result.shape)
            results[result] = place
            with code.block() as block:
                if result not in kept:
                    copy(code, result.type, home, place, once=True)
            copies += block
    with code.block() as region:
        if isinstance(node, Loop):
            captured = [homes[value] for value in node.operands[len(results) :]]
            write_trips(code, node, [*results.values()], captured)
        else:
            wishes = [targets[value] for value in group.graph.outputs]
            body = Body(code, group.graph, [*homes.values()], group.results.values(), wishes)
            results = dict(zip(group.graph.outputs, body.write(), strict=True))
    with code.block() as ending:
        move(code, [v.type for v in targets], [results[v] for v in targets], [*targets.values()])
    return _Parts((*code.tables, *code.builder.block), tuple(copies), tuple(region), tuple(ending))


def _on_threads(
    code: Code, node: Loop, parts: _Parts, extents: frozenset[Size]
) -> list[Kernel] | None:
    """None unless the race checker proves that the shares of the trips stay apart."""
    if not code.limits.is_independent(node):
        return None
    loops = (s for s in statements(parts.region) if isinstance(s, For) and s.var in code.counted)
    if (loop := next(loops, None)) is None or code.counted[loop.var].node is not node:
        return None
    homes = code.counted[loop.var].state
    if any(isinstance(home, Place) and home.buffer.space is not Space.GLOBAL for home in homes):
        return None
    found = spread(code, _up_to(loop, parts.region), loop)
    # The checker must see the accesses that it will see again after the kernel passes.
    shares = _kernel(code, unrolled(vectorized(parts.declarations + found.body)))
    shares = attrs.evolve(shares, groups=found.groups, threads=found.threads)
    if not is_race_free(shares):
        return None
    code.limits.check_total(found.most_steps, extents)
    tests = map_statements(parts.region, lambda s: () if _is_loop(s, loop) else (s,))
    kernels = [shares]
    if parts.copies:
        kernels.insert(0, _kernel(code, parts.declarations + parts.copies))
    if found.join or parts.results or kinds_of_failure(tests):
        kernels.append(_kernel(code, parts.declarations + found.join + tests + parts.results))
    return kernels


def _is_loop(statement: Statement, loop: For) -> bool:
    return isinstance(statement, For) and statement.var is loop.var


def _up_to(loop: For, block: Block) -> Block:
    """The block without what follows the loop: the failure of the trips that it has left out."""
    for position, statement in enumerate(block):
        if statement is loop:
            return block[: position + 1]
        if isinstance(statement, If) and loop in statements(statement.body):
            return (*block[:position], If(statement.condition, _up_to(loop, statement.body)))
    raise AssertionError("the loop lies in the block")


def _kernel(code: Code, body: Block) -> Kernel:
    builder = KernelBuilder("sequential")
    builder.emit(*body)
    kernel = builder.finish()
    most_bytes = _GPU_THREAD_BYTES if code.limits.on_gpu else _CPU_THREAD_BYTES
    if len(kernel.parameters) > _MOST_ARRAYS:
        raise RefusalError("it uses too many arrays for one kernel")
    nbytes = sum(buffer.size * buffer.dtype.itemsize for buffer in kernel.allocations)
    if not nonnegative(most_bytes - nbytes):
        raise RefusalError("it needs too much memory in each thread")
    bound = terms(kernel_bound(kernel))
    if sum(c for _, c in bound) >= 2**62 or any(atoms and is_loose(c) for atoms, c in bound):
        raise RefusalError("an index with no known limit could overflow in its offsets")
    return kernel
