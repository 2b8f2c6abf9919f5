"""Decide which nodes share a kernel.

Views, iotas and scalars that no array feeds are free: each group that needs one gets a copy.
First each matmul and reduction takes the elementwise ops that follow it. Then, from the last
node back, each cluster joins the earliest cluster that reads it, for as long as it can. A cluster
stands in the place of its last node, so every edge between clusters still points forward and no
cycle can form.
"""

import heapq
from collections.abc import Collection, Iterator

import attrs

from treadle.ir import (
    MAX_DIVISIONS,
    Check,
    Constant,
    Control,
    Fused,
    Graph,
    Interleave,
    Iota,
    Map,
    Node,
    Opaque,
    Reduce,
    Scatter,
    Update,
    Value,
    View,
    count_divisions,
    fixed_values,
    variables,
)
from treadle.ops import MatMul, OrderStatistics, Sort
from treadle.pipeline import Context
from treadle.schedule import Domain, Group


def _free_nodes(graph: Graph) -> set[Node]:
    free: set[Node] = set()
    for node in graph.nodes:
        is_scalar = isinstance(node, Constant | Map) and not node.types[0].shape
        if isinstance(node, View | Iota) or (
            is_scalar and all(_base(v).node in free for v in node.inputs)
        ):
            free.add(node)
    return free


def _base(value: Value) -> Value:
    while isinstance(value.node, View):
        value = value.node.source
    return value


def _reads_in_place(members: list[Node]) -> bool:
    """Whether these are maps with no view between them, so that none can be computed twice."""
    inside = set(members)
    return all(isinstance(node, Map | Check) for node in members) and not any(
        isinstance(value.node, View) and _base(value).node in inside
        for node in members
        for value in node.inputs
    )


def _loop_nests(group: Group, wanted: Collection[Node] = ()) -> list[Domain]:
    """The group's domains, and those in which a store or a product computes its operands.

    Given `wanted` nodes, it may leave out the nests that compute none of them.
    """
    writes = [node for node in group.opaque if isinstance(node, Update | Scatter)]
    operands = [value for node in writes for value in node.inputs if value not in group.sources]
    if wanted and len(writes) > 1:
        stored = (*group.graph.inputs, *(node.output() for node in writes))
        operands = [v for v in operands if any(n in wanted for n in Graph(stored, (v,)).nodes)]
    products = [node for node in group.opaque if isinstance(node, MatMul)]
    operands += [v for node in products for v in node.inputs if _base(v) not in group.sources]
    sorts = [node for node in group.opaque if isinstance(node, Sort | OrderStatistics)]
    operands += [v for node in sorts for v in node.inputs if _base(v) not in group.sources]
    pairs = (group.domain_of(node.inputs) for node in group.opaque if isinstance(node, Interleave))
    return [*group.domains, *(group.domain_of((value,)) for value in operands), *pairs]


def _has_too_many_divisions(group: Group) -> bool:
    """Each reshape of a transpose may double the index at which the group reads an input."""
    views = (node for node in group.graph.nodes if isinstance(node, View))
    if len([view for view in views if count_divisions(view.indices)]) < 2:
        return False
    reads = (e for nest in _loop_nests(group) for e in nest.elements if e.value in group.sources)
    return any(count_divisions(read.indices) > MAX_DIVISIONS for read in reads)


@attrs.frozen
class Obstacle:
    """Why a merge did not happen. `refusals` has a line for each scheduler that was asked."""

    reason: str
    refusals: tuple[str, ...] = ()


_NOT_FIRST = Obstacle("a producer tries only its first reader, so that no cycle can form")


class Clustering:
    def __init__(self, graph: Graph, context: Context, max_inputs: int, max_ops: int) -> None:
        self._context, self._max_inputs, self._max_ops = context, max_inputs, max_ops
        self.fixed = fixed_values(graph)
        self._nodes, self._free = graph.nodes, _free_nodes(graph)
        self._position = {node: k for k, node in enumerate(graph.nodes)}
        # A loop or a branch needs its operands in memory, as the caller needs the outputs.
        stored = [*graph.outputs]
        stored += [v for node in graph.nodes if isinstance(node, Control) for v in node.inputs]
        # One that only reshapes a result is that result's memory, and needs no kernel.
        self._aliases = {
            node
            for value in stored
            if isinstance(node := value.node, View)
            and node.is_reshape
            and node.source.node not in self._free
        }
        self._results = {*map(self._stored_as, stored)}
        self._computed = [
            node
            for node in graph.nodes
            if not isinstance(node, Constant)
            and (node not in self._free or node.output() in self._results)
        ]
        self._readers: dict[Value, set[Node]] = {}
        self._statistics: set[Node] = set()  # as small as a reduction's result, and made from it
        for node in self._computed:
            read = map(self._stored_as if isinstance(node, Control) else _base, node.inputs)
            for source in (v for v in read if v.node not in self._free):
                self._readers.setdefault(source, set()).add(node)
                derived = source.node in self._statistics and source.type.size == node.types[0].size
                if derived or isinstance(node, Reduce):
                    self._statistics.add(node)
        self._clusters = {node: [node] for node in self._computed}
        # By a cluster's last node: a node of the reader that it last tried, and what stopped it.
        self._stopped: dict[Node, tuple[Node, Obstacle]] = {}

    def _stored_as(self, value: Value) -> Value:
        return value.node.inputs[0] if value.node in self._aliases else value

    def steps(self) -> Iterator[tuple[Node, Graph | None]]:
        """In order: each group's last node with its subgraph, and each node that stays as it is."""
        for node in self._computed:
            if isinstance(node, Reduce | Opaque) and not isinstance(node, Fused | Control):
                self._take_epilogue(node)
        for node in reversed(self._computed):
            if self._clusters[node][-1] is node:
                while self._join_reader(self._clusters[node]):
                    pass
        for node in self._computed:
            if isinstance(node, Reduce):
                self._take_back_statistics(self._clusters[node])
        aliases = dict.fromkeys(node for node in self._nodes if node in self._aliases)
        for node in self._computed:
            if isinstance(node, Control):
                for alias in [value.node for value in dict.fromkeys(node.inputs)]:
                    if alias in aliases:
                        del aliases[alias]
                        yield alias, None
            if isinstance(node, Fused | Control):
                yield node, None
            elif self._clusters[node][-1] is node:
                yield node, self._subgraph(self._clusters[node])
        yield from ((alias, None) for alias in aliases)

    def boundaries(self) -> Iterator[tuple[Node, Node, Obstacle]]:
        """After `steps`: the last nodes of each two neighbours that stayed apart, and why."""
        for last in self._computed:
            if (cluster := self._clusters[last])[-1] is last and last in self._stopped:
                tried, obstacle = self._stopped[last]
                readers = {self._clusters[r][-1] for r in self._readers_of(cluster)} - {last}
                for reader in sorted(readers, key=self._position.__getitem__):
                    was_tried = self._clusters[tried][-1] is reader
                    yield last, reader, obstacle if was_tried else _NOT_FIRST

    def _readers_of(self, nodes: list[Node]) -> set[Node]:
        return {r for node in nodes for v in node.outputs for r in self._readers.get(v, ())}

    def _outputs_of(self, members: list[Node]) -> tuple[Value, ...]:
        inside = set(members)
        return tuple(
            value
            for node in members
            for value in node.outputs
            if value in self._results or not self._readers.get(value, set()) <= inside
        )

    def _subgraph(self, members: list[Node]) -> Graph:
        inside = set(members)
        bases = (_base(value) for node in members for value in node.inputs)
        outside = (v for v in bases if v.node not in inside and v.node not in self._free)
        return Graph(tuple(dict.fromkeys(outside)), self._outputs_of(members))

    def _take_epilogue(self, anchor: Node) -> None:
        """Grow forward, and keep the longest run whose only outputs are its last node's."""
        members, best = [anchor], [anchor]
        frontier = sorted(self._position[node] for node in self._readers_of(members))
        while frontier and len(members) < self._max_ops:
            node = self._nodes[heapq.heappop(frontier)]
            if node in members:
                continue
            if not isinstance(node, Map | Check) or len(self._clusters[node]) > 1:
                break
            if node.types[0].size != anchor.types[0].size:
                break
            members = [*members, node]
            for reader in self._readers_of([node]):
                heapq.heappush(frontier, self._position[reader])
            if self._outputs_of(members) == node.outputs:
                if self._obstacle(members, members[1:]):
                    break
                best = members
        self._clusters.update(dict.fromkeys(best, best))

    def _join_reader(self, cluster: list[Node]) -> bool:
        readers = [self._clusters[r] for r in self._readers_of(cluster).difference(cluster)]
        if readers:
            earliest = min(readers, key=lambda reader: self._position[reader[-1]])
            joined = sorted(cluster + earliest, key=self._position.__getitem__)
            if not (obstacle := self._obstacle(joined, cluster)):
                self._clusters.update(dict.fromkeys(joined, joined))
                return True
            self._stopped[cluster[-1]] = earliest[-1], obstacle
        return False

    def _take_back_statistics(self, cluster: list[Node]) -> None:
        """A reader that a reduction did not join would compute its statistics for each element."""
        last = cluster[-1]
        if last not in self._stopped:
            return
        reader, moved = self._clusters[self._stopped[last][0]], list[Node]()
        if reader is cluster or not all(isinstance(node, Map | Check) for node in reader):
            return
        for node in reader[:-1]:
            sources = {_base(value).node for value in node.inputs} - self._free
            if node in self._statistics and sources <= {*cluster, *moved}:
                moved.append(node)
        joined = sorted(cluster + moved, key=self._position.__getitem__)
        others = (self._clusters[r][-1] for r in self._readers_of(joined).difference(joined))
        in_order = all(self._position[r] > self._position[joined[-1]] for r in others)
        if moved and in_order and not self._obstacle(joined, moved):
            rest = [node for node in reader if node not in moved]
            self._clusters.update(dict.fromkeys(joined, joined) | dict.fromkeys(rest, rest))
            self._stopped[joined[-1]] = self._stopped[last]

    def _obstacle(self, members: list[Node], added: list[Node]) -> Obstacle | None:
        if len(members) > self._max_ops:
            return Obstacle(f"together they exceed max_ops, which is {self._max_ops}")
        if any(isinstance(node, Control) for node in members):
            return Obstacle("one of them is a loop, a branch or a use of a run-time size")
        if any(isinstance(node, Fused) for node in members):
            return Obstacle("one of them was a finished group before this pass")
        if len({node.output() in self.fixed for node in members}) > 1:
            return Obstacle("the producer depends on weights alone, so it runs once, on load")
        context, group = self._context, Group(self._subgraph(members), self.fixed)
        if len(group.graph.inputs) > self._max_inputs:
            return Obstacle(f"together they exceed max_inputs, which is {self._max_inputs}")
        doubtful = [] if _reads_in_place(members) else added
        doubtful = [node for node in doubtful if self._may_repeat(node, members)]
        nests = _loop_nests(group, doubtful) if doubtful else []
        for node in doubtful:
            if self._is_repeated(node, nests):
                name = node.op.text if isinstance(node, Map) else node.name
                return Obstacle(f"each element of {name} would be computed more than once")
        if _has_too_many_divisions(group):
            return Obstacle(f"an index would take more than {MAX_DIVISIONS} divisions")
        if context.scheduler_for(group):
            return None
        asked = context.schedulers if context.takes_notes else ()
        refusals = tuple(f"{s.name}: {s.refusal(group, context.traits)}" for s in asked)
        return Obstacle("no scheduler accepts them together", refusals)

    def _may_repeat(self, node: Node, members: list[Node]) -> bool:
        if isinstance(node, Reduce | Opaque):
            return False  # their schedulers decide where they are computed
        return not self._follows_its_reader(node, members)

    def _follows_its_reader(self, node: Node, members: list[Node]) -> bool:
        """Whether it is computed just as often as one map of the group, which is checked itself."""
        value = node.output()
        if value in self._results or len(readers := self._readers.get(value, set())) != 1:
            return False
        (reader,) = readers
        return (
            isinstance(reader, Map | Check)
            and reader in members
            and reader not in self._statistics
            and all(operand is value or _base(operand) is not value for operand in reader.inputs)
        )

    def _is_repeated(self, node: Node, nests: list[Domain]) -> bool:
        """Whether one loop nest would compute each element of the node more than once."""
        for domain in nests:
            reads = [element for element in domain.elements if element.value.node is node]
            if len(reads) > 1:
                return True
            if reads and node not in self._statistics and node.types[0].size != 1:
                used = {var for index in reads[0].indices for var in variables(index)}
                if not used.issuperset(var for var in domain.dimensions if var.extent != 1):
                    return True
        return False
