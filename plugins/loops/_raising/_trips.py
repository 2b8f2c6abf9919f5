"""Replace a loop by ops that each run for all its trips, if that gives the same values.

Trips need not be quite independent for it. All of one op runs before the next, so it is enough
that wherever two trips touch an element, the earlier trip does so in an earlier op.
"""

from collections.abc import Iterator, Sequence

import attrs

from treadle.ir import (
    Check,
    DType,
    Gather,
    Graph,
    Index,
    Least,
    Loop,
    Map,
    Node,
    Requirement,
    Size,
    Update,
    Value,
    View,
    axes_of,
    maximum,
    minimum,
    nested_nodes,
    sizes_in,
    subexpressions,
    terms,
)
from treadle.plugins.loops._dependence._accesses import Access, conflicts
from treadle.plugins.loops._dependence._accumulators import Accumulation
from treadle.plugins.loops._dependence._carried import Carried, Role, classify
from treadle.plugins.loops._dependence._solver import Facts, follows, is_possible, simplified
from treadle.plugins.loops._raising._batch import Batch, Trips
from treadle.plugins.loops._raising._builder import StaysError, fresh_inputs, moved, unproved_bounds
from treadle.plugins.loops._raising._costs import SHORT, is_costly, steps_of
from treadle.plugins.loops._raising._straight import Region, straightened


class _ConflictError(StaysError):
    def __init__(self, pair: tuple[Access, Access] | None = None) -> None:
        super().__init__("a trip may need what an earlier one has written")
        self.pair = pair


class Raiser:
    """It remembers what it has made of each loop, since every loop around that one asks again."""

    def __init__(self) -> None:
        self._bodies: dict[tuple[Loop, Facts], Region | StaysError] = {}

    def raised(self, loop: Loop, known: Facts, *, may_split: bool = False) -> Region:
        """A graph from the body's inputs, which stand for the operands, to the loop's results."""
        if _never_runs(loop, known):
            return Region(Graph(loop.body.inputs, loop.body.inputs[: len(loop.types)]))
        body = self._body(loop, known)
        straight, count = attrs.evolve(loop, body=body.graph), _count(loop, known)
        facts = (count - 1 - loop.counter, *(one.index for one in body.requirements))
        requirements = _at_the_ends(body.requirements, loop.counter, count, known)
        trips = Trips(
            loop.counter, 0, count, known, facts, _runs_along_rows(straight), _sizes(loop)
        )
        extents = {e for node in body.graph.nodes for type_ in node.types for e in type_.shape}
        if requirements and not all(
            follows(e, known + facts[:1] * _varies(e, loop)) for e in extents
        ):
            raise StaysError("an extent could be negative if there is no trip")
        try:
            results, is_padded = _run(straight, trips, body.graph.inputs)
        except _ConflictError as conflict:
            if not may_split or (pivot := _pivot(conflict.pair, trips)) is None:
                raise
            results, is_padded = _run_in_two(straight, trips, pivot)
        graph = Graph(body.graph.inputs, tuple(results))
        return Region(graph, requirements, is_padded or body.is_padded)

    def _body(self, loop: Loop, known: Facts) -> Region:
        if (loop, known) not in self._bodies:
            try:
                if loop.tested or loop.binds:
                    raise StaysError("the data ends it, or what it carries changes its shape")
                facts = (*known, _count(loop, known) - 1 - loop.counter)
                self._bodies[loop, known] = straightened(loop.body, facts, self._inner)
            except StaysError as refusal:
                self._bodies[loop, known] = refusal.with_traceback(None)
        if isinstance(body := self._bodies[loop, known], StaysError):
            raise StaysError(str(body))
        return body

    def _inner(self, loop: Loop, known: Facts) -> Region:
        """An inner loop that cannot be raised stays, with a straight body."""
        try:
            return self.raised(loop, known)
        except StaysError:
            body = self._body(loop, known)
            kept = attrs.evolve(loop, body=body.graph, operands=fresh_inputs(loop.operands))
            requirements = _at_the_ends(body.requirements, loop.counter, _count(loop, known), known)
            return Region(Graph(kept.operands, kept.outputs), requirements, body.is_padded)


def _never_runs(loop: Loop, known: Facts) -> bool:
    """In such a loop the facts contradict one another, and so would prove anything."""
    return loop.trips is not None and not loop.binds and not is_possible((*known, loop.trips - 1))


def _count(loop: Loop, known: Facts) -> Index:
    assert loop.trips is not None
    return simplified(maximum(loop.trips, 0), known)


def _sizes(loop: Loop) -> tuple[Size, ...]:
    """All that the loop takes from outside, in an order that is the same in every process."""
    parts = (part for part in subexpressions(loop.trips or 0) if isinstance(part, Size))
    return tuple(size for size in dict.fromkeys((*loop.body.sizes, *parts)) if size != loop.counter)


def _varies(index: Index, loop: Loop) -> bool:
    return loop.counter in sizes_in(index)


def _at_the_ends(
    requirements: Sequence[Requirement], counter: Size, count: Index, known: Facts
) -> tuple[Requirement, ...]:
    """Tests that pass just if the requirements hold in every trip."""
    has_trips, tests = simplified(minimum(count, 1), known), []
    for requirement in requirements:
        if not _is_concave(requirement.index, counter):
            raise StaysError("a requirement must be tested in each trip")
        for end in (0, count - 1):
            (index,) = moved([requirement.index], {counter: end})
            if not follows(index, (*known, count - 1)):
                if follows(-1 - index, (*known, count - 1)):
                    raise StaysError("one of its trips fails")
                tests.append(Requirement(index * has_trips, requirement.failure))
    return tuple(dict.fromkeys(tests))


def _is_concave(index: Index, counter: Size) -> bool:
    """Then it is least in the first trip or in the last."""
    for atoms, coefficient in terms(index):
        match [atom for atom in atoms if counter in sizes_in(atom)]:
            case [] | [Size()]:
                pass
            case [Least(left, right)] if len(atoms) == 1 and coefficient > 0:
                if not (_is_concave(left, counter) and _is_concave(right, counter)):
                    return False
            case _:
                return False
    return True


def _runs_along_rows(loop: Loop) -> bool:
    """Whether the counter is a better axis for vectors than the body's own axes are.

    It is if it moves through memory in smaller steps, or if they are too short for costly ops.
    """
    maps = [node for node in loop.body.nodes if isinstance(node, Map)]
    is_short = all(e in range(SHORT + 1) for node in maps for e in node.types[0].shape)
    if is_short and any(map(is_costly, maps)) and any(node.types[0].shape for node in maps):
        return True
    for kind in (Update, View):  # a write shows the axes that are kept
        votes = 0
        for node in nested_nodes(loop.body):
            if isinstance(node, kind) and isinstance(node, Update | View):
                step, own = steps_of(node, loop.counter)
                if step and any(own):
                    votes += 1 if step < min(filter(None, own)) else -1
        if votes:
            return votes > 0
    return False


def _run(loop: Loop, trips: Trips, operands: Sequence[Value]) -> tuple[list[Value], bool]:
    """The loop's results after these trips, and whether any extent was padded."""
    body, known = loop.body, (*trips.known, *trips.required)
    roles = classify(loop, known)
    writes = {node: how for role in roles for node, how in _writes(loop, role, known)}
    batch, sums = Batch(trips, writes), dict[int, Accumulation]()
    batch.new.update(zip(body.inputs, operands, strict=True))
    for k, role in enumerate(roles):
        if role.role in (Role.REDUCTION, Role.TOKEN) and not role.accesses:
            if role.role is Role.TOKEN and loop.types[k].dtype is not DType.BOOL:
                raise StaysError("it checks what it carries")
            sums[k] = Accumulation(role.op, role.compares)
            batch.start_empty(body.inputs[k], sums[k])
    kept = [
        value for value, role in zip(body.outputs, roles, strict=True) if role.role is not Role.LAST
    ]
    batch.run(body, kept)
    results = []
    for k, (value, role) in enumerate(zip(body.outputs, roles, strict=True)):
        if k in sums:
            results.append(batch.accumulated(operands[k], value, sums[k]))
        elif role.role is Role.LAST:
            results.append(_last(value, operands[k], body, batch, trips))
        else:
            results.append(batch.new[value])
    return results, batch.is_padded


def _writes(loop: Loop, role: Carried, known: Facts) -> Iterator[tuple[Node, Accumulation | None]]:
    """The updates of a carried array. Those that all trips make to one part say how they add up."""
    if role.role is Role.DEPENDENT and not role.accesses:
        raise _ConflictError
    summed: set[Access] = set()
    has_loops = any(isinstance(node, Loop) for node in loop.body.nodes)
    for earlier, later in (
        () if role.role is Role.DISJOINT else conflicts(loop, role.accesses, known)
    ):
        commute = earlier.accumulates is not None and earlier.accumulates == later.accumulates
        if has_loops or not (commute or _position(earlier) < _position(later)):
            raise _ConflictError((earlier, later))
        if earlier is later:
            if any(_varies(index, loop) for index in earlier.indices or ()):
                raise StaysError("its trips accumulate into parts that overlap")
            summed.add(earlier)
    for access in role.accesses:
        if access.is_write and access.flow.node:
            yield access.flow.node, access.accumulates if access in summed else None


def _position(access: Access) -> tuple[int, bool]:
    """Accesses in the order in which they happen."""
    writes, version = 0, access.version
    while version.operands:
        writes += isinstance(version.node, Update)
        version = version.operands[0]
    return writes, access.is_write


def _last(value: Value, first: Value, body: Graph, batch: Batch, trips: Trips) -> Value:
    """The last trip's value is computed by itself, so that the others' need not be stored."""
    cone = Graph(body.inputs, (value,))
    for node in nested_nodes(cone):
        may_fail = isinstance(node, Check | Gather) and node.output() not in batch.new
        if may_fail or isinstance(node, Loop):
            raise StaysError("each trip checks a value of which only the last is kept")
    count = simplified(minimum(trips.count, 1), trips.known)
    start = trips.start + trips.count - count
    last = Batch(attrs.evolve(trips, start=start, count=count, is_last_axis=False), {})
    last.new.update({v: new for v, new in batch.new.items() if not batch.is_batched(v)})
    last.run(body, [value])
    axes, exists = axes_of(value.shape), (count - 1,)
    result = last.build.view(last.batched(value), value.shape, (0, *axes), exists)
    return last.build.where(value.shape, exists, result, first)


def _pivot(pair: tuple[Access, Access] | None, trips: Trips) -> Index | None:
    """The one trip that writes what all trips read, as `j == k` does in Floyd and Warshall's."""
    write, read = pair or (None, None)
    if not (write and read and write.is_write and write.indices and read.indices):
        return None
    for written, wanted in zip(write.indices, read.indices, strict=False):
        pivot = wanted - written + trips.counter
        is_steady = trips.counter in sizes_in(written) and sizes_in(pivot) <= {*trips.sizes}
        if is_steady and not unproved_bounds([pivot], (trips.count,), trips.known):
            return pivot
    return None


def _run_in_two(loop: Loop, trips: Trips, pivot: Index) -> tuple[list[Value], bool]:
    """The trips up to the pivot read the old element, and the later ones read the new."""
    operands, count = loop.body.inputs, len(loop.types)
    before = attrs.evolve(trips, count=pivot + 1)
    middle, is_padded = _run(attrs.evolve(loop, trips=before.count), before, operands)
    required = (*trips.required, loop.counter - before.count)
    after = attrs.evolve(trips, start=pivot + 1, count=trips.count - pivot - 1, required=required)
    results, _ = _run(loop, after, (*middle, *operands[count:]))
    return results, is_padded
