"""Close the bodies of regions, and cut a graph into stages at its run-time sizes.

A front end uses a run-time size like any other, so `arange(n)` has no operand that says where `n`
comes from. A pass could then move that node ahead of the one that binds `n`, or drop the latter.
Staging makes the order explicit: all that uses `n` goes into a `Stage`, whose operands include a
value with the extent `n`. To a pass that runs on the stage's body, `n` is an ordinary size.
"""

import collections
from collections.abc import Callable, Iterable, Sequence

import attrs

from treadle._errors import UnsupportedError
from treadle.ir._failure import check_error
from treadle.ir._graphs._control import Control, Loop, Stage, in_order
from treadle.ir._graphs._graph import Graph, Node, Value, not_staged
from treadle.ir._graphs._overwriting import overwritten, storage_of
from treadle.ir._graphs._primitives import (
    Constant,
    Gather,
    Input,
    Iota,
    View,
    fixed_values,
    sizes_of,
)
from treadle.ir._indices._addressing import evaluate_index
from treadle.ir._indices._index import Size, nonnegative, sizes_in
from treadle.ir._indices._run_time import RegionScope, Requirement
from treadle.ir._types import Array

# These cost nothing, so each body that reads one gets a copy, and never the stored elements.
_COPIED = View | Iota | Constant


def staged(graph: Graph, *, is_finished: bool = True) -> Graph:
    """The graph with each use of a run-time size inside a `Stage`, as passes and hashes need it.

    `treadle.compile` does this itself. The sizes can be given no further requirement afterwards,
    unless this is only a part of a graph that is still being built.
    """
    cut = set(graph.inputs)
    is_needed = any(size._origin for node in graph.nodes for size in _needs(node))
    if is_needed or _untested(graph.outputs):
        stages = _Stages(graph.outputs, cut.__contains__, lambda size: size not in graph.sizes)
        graph = attrs.evolve(graph, outputs=stages.outputs())
        for origin in (size._origin for size in stages._sizes if not is_finished):
            assert origin
            origin.closed = False
    return _with_fixed_inputs(graph)


def bind_sizes(graph: Graph, sizes: dict[Size, int], evaluate: Callable[[Value], Array]) -> None:
    """Add the run-time sizes that a graph uses to `sizes`, and test what they require so far.

    A front end can then evaluate part of a graph that it is still building, and so cannot stage.
    `evaluate` gives the contents of an earlier value.
    """
    pending = set[Size]().union(*map(_needs, graph.nodes))
    tests: list[Requirement] = []
    while pending:
        size = pending.pop()
        if (origin := size._origin) is None:
            sizes[size] = sizes[size]  # the mapping may work it out on demand
        elif size not in sizes:
            if origin.witness is None:
                raise UnsupportedError(f"{size.label!r} has no one value: it changes in a loop")
            sizes[size] = evaluate(origin.witness).shape[origin.witness.shape.index(size)]
            tests += origin.requirements
            pending.update(*(sizes_in(test.index) for test in origin.requirements))
    for test in tests:
        if evaluate_index(test.index, sizes) < 0:
            raise check_error(test.failure)


def close_bodies(
    scopes: Sequence[RegionScope],
    outputs: Sequence[Sequence[Value]],
    inputs: Sequence[Value] = (),
    initial: Sequence[Value] = (),
) -> tuple[list[Graph], tuple[Value, ...]]:
    """A closed graph for each body that was built in a scope, and the values that they capture.

    Each graph takes `inputs`, and then all the captured values. A loop starts with `initial`.

    A body gets the elements of a view, and not its source, if it is one element or if the loop
    overwrites that source. With `pivot = a[k, k]`, a loop that writes `a` would else need a copy.
    """
    written = {storage_of(value) for value in initial}
    own, start = set(inputs), scopes[0].start
    captured: dict[Value, None] = {}

    def is_leaf(value: Value) -> bool:
        node = value.node
        is_outside = node._serial < start
        if is_outside and isinstance(node, _COPIED):
            array = _array_around(node)
            is_outside = array is not None and (value.type.size == 1 or array in written)
        if (is_outside or isinstance(node, Input)) and value not in own:
            captured[value] = None
        return value in own or value in captured

    results = [
        _Stages(values, is_leaf, lambda size: size._serial > start, scope.requirements).outputs()
        for scope, values in zip(scopes, outputs, strict=True)
    ]
    return [_closed((*inputs, *captured), values) for values in results], tuple(captured)


def _array_around(node: Node) -> Value | None:
    """The stored array of which a node reads only a part."""
    if not isinstance(node, View | Gather):
        return None
    array = node.inputs[0]
    while isinstance(array.node, View) or _is_row(array.node):
        array = array.node.inputs[0]
    if isinstance(array.node, _COPIED) or nonnegative(2 * node.types[0].size - array.type.size - 1):
        return None
    return array


def _is_row(node: Node) -> bool:
    return isinstance(node, Gather) and node.indices.type.size == 1


def _closed(
    leaves: Sequence[Value], outputs: Sequence[Value], tests: Iterable[Requirement] = ()
) -> Graph:
    """What computes the outputs from the leaves, with inputs of its own and a list of its sizes."""
    inputs = [Input(leaf.type).output() for leaf in leaves]
    body = Graph(tuple(leaves), tuple(outputs)).rewrite(lambda _: None, inputs)
    return attrs.evolve(body, sizes=used_sizes(body, tests))


def used_sizes(body: Graph, tests: Iterable[Requirement] = ()) -> tuple[Size, ...]:
    """The sizes that a body, and the tests before it, take from outside."""
    nodes = (*(value.node for value in body.inputs), *body.nodes)
    return in_order(set().union(*map(_needs, nodes), *(sizes_in(test.index) for test in tests)))


def require_staged(graph: Graph) -> None:
    """Refuse a graph that uses a size from its own data, but has lost the node that binds it."""
    inputs = set(graph.inputs)
    for size in frozenset[Size]().union(*map(_needs, graph.nodes)).difference(graph.sizes):
        if size._origin and (witness := size._origin.witness) is not None:
            behind = Graph(graph.inputs, (witness,)).nodes
            if any(value in inputs for node in behind for value in node.inputs):
                raise not_staged(size)


def _needs(node: Node) -> frozenset[Size]:
    return node.needs if isinstance(node, Control) else sizes_of(node)


def _untested(outputs: Sequence[Value]) -> list[Size]:
    """The sizes of the outputs whose requirements wait for a stage, even if no node uses them."""
    sizes = (size for value in outputs for extent in value.shape for size in sizes_in(extent))
    return [s for s in sizes if s._origin and s._origin.requirements and not s._origin.closed]


class _Stages:
    """Assigns each node to a stage. Stage 0 uses no size that the graph itself binds.

    A node that binds a size runs as early as it can, and the size is known from the next stage on.
    Every other node runs as late as it can, so that it stays beside its readers and can fuse.
    But a read of part of an array is no later than the write that overwrites the array.
    """

    def __init__(
        self,
        outputs: Sequence[Value],
        is_leaf: Callable[[Value], bool],
        is_own: Callable[[Size], bool],
        on_entry: Sequence[Requirement] = (),
    ) -> None:
        self._outputs, self._is_leaf, self._is_own = outputs, is_leaf, is_own
        self._earliest: dict[Node, int] = {}  # in an order in which they can run
        self._sizes: dict[Size, Value] = {}  # those that are bound and used, with their witnesses
        self._requirements = [*on_entry]
        self._unvisited = [*reversed(outputs)]
        self._witnesses(_untested(outputs))
        while self._unvisited:
            self._visit(self._unvisited.pop())

    def _witnesses(self, sizes: Iterable[Size]) -> list[Value]:
        found = []
        for size in in_order({size for size in sizes if size._origin}):
            origin = size._origin
            if origin and origin.witness is not None and self._is_own(size):
                found.append(origin.witness)
                if size not in self._sizes:
                    self._sizes[size], origin.closed = origin.witness, True
                    self._requirements += origin.requirements
                    for requirement in origin.requirements:
                        self._unvisited += self._witnesses(sizes_in(requirement.index))
        return found

    def _visit(self, start: Value) -> None:
        stack = [] if self._is_leaf(start) else [start.node]
        while stack:
            if (node := stack[-1]) in self._earliest:
                stack.pop()
                continue
            operands = [value.node for value in node.inputs if not self._is_leaf(value)]
            binders = [value.node for value in self._witnesses(_needs(node))]
            if missing := [other for other in (*operands, *binders) if other not in self._earliest]:
                stack += reversed(missing)
            else:
                after = [self._earliest[other] for other in operands]
                after += [self._earliest[binder] + 1 for binder in binders]
                self._earliest[node] = max(after, default=0)

    def _known_from(self, sizes: Iterable[Size]) -> int:
        binders = (self._sizes[size].node for size in sizes if size in self._sizes)
        return max((self._earliest[binder] + 1 for binder in binders), default=0)

    def outputs(self) -> tuple[Value, ...]:
        """The outputs, as the stages compute them."""
        if not self._sizes and not self._requirements:
            return tuple(self._outputs)
        tests = collections.defaultdict(list)
        for requirement in dict.fromkeys(self._requirements):
            tests[self._known_from(sizes_in(requirement.index))].append(requirement)
        last = max([*self._earliest.values(), *tests])
        stage_of, exits = self._assign(last, {})
        if deadlines := self._deadlines(stage_of):
            stage_of, exits = self._assign(last, deadlines)
        new: dict[Value, Value] = {}
        # Each stage binds a size for the next, so none is dropped or moved ahead of a test.
        # With nothing to test, the nodes of stage 0 stay where they are.
        for number in range(0 if tests[0] else 1, last + 1):
            made = [*(exits[number] if number < last else dict.fromkeys(self._outputs))]
            leaves = self._leaves(number, made, tests[number], stage_of)
            operands = tuple(new.get(leaf, leaf) for leaf in leaves)
            stage = Stage(_closed(leaves, made, tests[number]), operands, tuple(tests[number]))
            new.update(zip(made, stage.outputs, strict=True))
        return tuple(new[value] for value in self._outputs)

    def _deadlines(self, stage_of: dict[Node, int]) -> dict[Node, int]:
        """For each read of part of an overwritten array, the last stage that has it intact."""
        intact: dict[Value | None, int] = {}
        for node, stage in stage_of.items():
            for array in map(storage_of, overwritten(node)):
                intact[array] = min(stage, intact.get(array, stage))
        return {
            node: intact[read]
            for node, earliest in self._earliest.items()
            if intact and (read := _array_around(node)) in intact and earliest <= intact[read]
        }

    def _assign(
        self, last: int, deadlines: dict[Node, int]
    ) -> tuple[dict[Node, int], dict[int, dict[Value, None]]]:
        """The stage of each node, and the values that each stage hands to later ones."""
        binders = {witness.node for witness in self._sizes.values()}
        readers = collections.defaultdict[Value, set[int]](set)
        for value in self._outputs:
            readers[value].add(last)
        for witness in self._sizes.values():
            readers[witness].add(last)
        stage_of: dict[Node, int] = {}
        exits = collections.defaultdict[int, dict[Value, None]](dict)
        for node in reversed(self._earliest):
            stages = set().union(*(readers[value] for value in node.outputs))
            deadline = deadlines.get(node, last)
            if not isinstance(node, _COPIED) or deadline < max(stages):
                latest = min(deadline, *stages)
                stage = stage_of[node] = self._earliest[node] if node in binders else latest
                stages = {stage}
                exits[stage].update({v: None for v in node.outputs if readers[v] - stages})
            for value in node.inputs:
                readers[value] |= stages
        return stage_of, exits

    def _leaves(
        self,
        number: int,
        outputs: Sequence[Value],
        tests: Sequence[Requirement],
        stage_of: dict[Node, int],
    ) -> list[Value]:
        """What a stage takes from outside: values, and a witness for each size that it uses."""
        leaves: dict[Value, None] = {}
        seen: set[Node] = set()
        pending = [*reversed(outputs)]

        def use(sizes: frozenset[Size]) -> None:
            pending.extend(self._sizes[size] for size in in_order(sizes) if size in self._sizes)

        for test in tests:
            use(sizes_in(test.index))
        while pending:
            if (value := pending.pop()) in leaves:
                continue
            if self._is_leaf(value) or stage_of.get(value.node, number) < number:
                leaves[value] = None
                use(frozenset[Size]().union(*map(sizes_in, value.shape)))
            elif value.node not in seen:
                seen.add(value.node)
                use(_needs(value.node))
                pending += reversed(value.node.inputs)
        return [*leaves]


def _with_fixed_inputs(graph: Graph) -> Graph:
    """Mark each input of a body as fixed if it is a weight, or the same in all of a loop's trips.

    Passes then keep the work on it apart, and the planner moves that work out of the body.
    """
    if not any(isinstance(node, Control) and node.bodies for node in graph.nodes):
        return graph
    fixed = fixed_values(graph)
    flags = {
        node.bodies: [value in fixed for value in node.arguments]
        for node in graph.nodes
        if isinstance(node, Control)
    }

    def mark(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Control) or not node.bodies:
            return None
        wanted = flags[node.bodies]
        if isinstance(node, Loop):
            wanted = [position >= len(node.types) for position in range(len(node.operands))]
        bodies = [_with_fixed_inputs(_marked(body, wanted)) for body in node.bodies]
        return None if tuple(bodies) == node.bodies else node.with_bodies(bodies).outputs

    marked = graph.rewrite(mark)
    return graph if marked.outputs == graph.outputs else marked


def _marked(body: Graph, flags: Sequence[bool]) -> Graph:
    inputs = [
        value if getattr(value.node, "fixed", None) is flag else Input(value.type, flag).output()
        for value, flag in zip(body.inputs, flags, strict=True)
    ]
    return body if tuple(inputs) == body.inputs else body.rewrite(lambda _: None, inputs)
