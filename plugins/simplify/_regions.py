"""Strip loops, branches and stages of what they need not carry, give or take.

A front end may hand a region every variable in sight. Each round of this pass finds what is used,
and builds the graph again from just that. A result that is only passed through becomes the outer
value, which may leave more for the next round.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import (
    Cond,
    Constant,
    Control,
    Graph,
    Iota,
    Loop,
    Map,
    Node,
    Reduce,
    Stage,
    Update,
    Value,
    View,
    sizes_in,
    staged,
)
from treadle.pipeline import Context, GraphPass
from treadle.plugins.simplify._liveness import Uses, find_uses, is_witness
from treadle.plugins.simplify._selects import (
    Facts,
    can_run_both,
    folded,
    is_same,
    scalar_constant,
    selected,
)

_ROUNDS = 5  # most programs are finished after two, and the third finds that out
_MOST_NODES = 100  # in a branch that is worth a try as selects
_NEVER_FAILS = Constant | Iota | View | Map | Reduce | Update

Results = dict[int, Value]
"""What stands for each used result of a region, by its position."""


@attrs.frozen
class SimplifyRegions(GraphPass):
    """Drop what loops and branches carry in vain, and make selects of cheap branches."""

    name: ClassVar[str] = "simplify-regions"
    enters_bodies: ClassVar[bool] = True

    def run(self, graph: Graph, context: Context) -> Graph:
        original = graph
        for _ in range(_ROUNDS):
            if not any(isinstance(node, Control) and node.bodies for node in graph.nodes):
                break
            same = {value: value for value in graph.inputs}
            outputs = _Rebuilder(find_uses(graph), same, Facts()).values(graph.outputs)
            if outputs == graph.outputs:
                break
            graph = attrs.evolve(graph, outputs=outputs)
        return graph if graph is original else staged(graph)  # which marks what no trip changes


class _Rebuilder:
    """Builds the used nodes of one graph again. `inputs` says what stands for each used input."""

    def __init__(self, uses: Uses, inputs: Mapping[Value, Value], facts: Facts) -> None:
        self._uses, self._new, self._facts = uses, dict(inputs), facts

    def values(self, wanted: Sequence[Value]) -> tuple[Value, ...]:
        for node in self._uses.graph.nodes:
            if node in self._uses.nodes:
                for position, value in self._results(node).items():
                    self._new.setdefault(node.output(position), value)
        return tuple(self._new[value] for value in wanted)

    def _results(self, node: Node) -> Results:
        match node:
            case Loop():
                return self._loop(node)
            case Cond():
                return self._cond(node)
            case Stage():
                return self._stage(node)
        node = node.with_inputs([self._new[value] for value in node.inputs])
        simpler = folded(node)
        return {0: simpler} if simpler else dict(enumerate(node.outputs))

    def _used_results(self, node: Node) -> list[int]:
        return [k for k, value in enumerate(node.outputs) if value in self._uses.values]

    def _operands(self, node: Control, start: int = 0) -> dict[int, Value]:
        """By position, each operand from `start` on that some body uses."""
        bodies = self._uses.bodies[node]
        return {
            k: self._new[node.arguments[k]]
            for k in range(start, len(node.arguments))
            if any(body.graph.inputs[k] in body.values for body in bodies)
        }

    def _body(
        self,
        body: Uses,
        results: Sequence[int],
        operands: Mapping[int, Value],
        facts: Facts,
        known: Mapping[Value, Value],
        carried: Sequence[int] = (),
    ) -> Graph:
        """A body that takes `carried` and then `_passed(operands)`.

        Constants move inside. So do the values in `known`, which stand for operands.
        """
        old = body.graph
        inputs = {operand: old.inputs[k] for k, operand in reversed([*operands.items()])}
        inner = {old.inputs[k]: old.inputs[k] for k in carried}
        for k, operand in operands.items():
            outside = operand if scalar_constant(operand) else known.get(operand)
            inner[old.inputs[k]] = outside or inputs[operand]
        outputs = _Rebuilder(body, inner, facts).values([old.outputs[k] for k in results])
        taken = (*(old.inputs[k] for k in carried), *(inputs[v] for v in _passed(operands)))
        # An input that only the other branch reads still has its extents.
        used = body.sizes.union(*(sizes_in(extent) for value in taken for extent in value.shape))
        sizes = tuple(size for size in old.sizes if size in used)
        is_unchanged = (taken, outputs, sizes) == (old.inputs, old.outputs, old.sizes)
        return old if is_unchanged else Graph(taken, outputs, sizes)

    def _stage(self, node: Stage) -> Results:
        (uses,), outer = self._uses.bodies[node], self._uses.graph
        used, operands = self._used_results(node), self._operands(node)
        required = (*self._facts.required, *(one.index for one in node.requirements))
        body = self._body(uses, used, operands, attrs.evolve(self._facts, required=required), {})
        passed = _passed(operands)
        if not node.requirements and not any(is_witness(value, outer) for value in passed):
            return dict(zip(used, _inlined(body, passed), strict=True))
        outputs = dict(zip(used, body.outputs, strict=True))
        results = {
            k: outside
            for k, value in outputs.items()
            if (outside := _outside(value, body, passed)) and not is_witness(outside, outer)
        }
        if len(results) == len(used):  # something must still depend on the tests
            del results[_cheapest(results)]
        kept = tuple(dict.fromkeys(value for k, value in outputs.items() if k not in results))
        stage = _changed(node, body=_giving(body, kept), operands=passed)
        return {k: results.get(k) or stage.output(kept.index(outputs[k])) for k in used}

    def _cond(self, node: Cond) -> Results:
        condition, used = self._new[node.condition], self._used_results(node)
        operands, arms = self._operands(node), self._uses.bodies[node]
        passed = _passed(operands)
        then, otherwise = (
            self._body(arm, used, operands, self._facts, {condition: ops.constant(truth)})
            for arm, truth in zip(arms, (True, False), strict=True)
        )
        sides = zip(then.outputs, otherwise.outputs, strict=True)
        pairs = dict(zip(used, sides, strict=True))
        is_even = all(a.type == b.type for a, b in pairs.values())
        if is_even and (constant := scalar_constant(condition)):
            taken = then if constant.array else otherwise
            return dict(zip(used, _inlined(taken, passed), strict=True))
        known = {
            k: (first, second)
            for k, (a, b) in pairs.items()
            if (first := _outside(a, then, passed)) and (second := _outside(b, otherwise, passed))
            if first is second or not first.shape
        }
        if is_even and len(known) < len(used) and len(then.nodes + otherwise.nodes) <= _MOST_NODES:
            both = [Graph(passed, _inlined(body, passed)) for body in (then, otherwise)]
            if can_run_both(both[0], both[1], self._facts):
                known = dict(zip(used, zip(*(b.outputs for b in both), strict=True), strict=True))
        is_ignored = len(known) == len(used) and all(is_same(*pair) for pair in known.values())
        if is_ignored and self._may_fail(node.condition):
            del known[_cheapest({k: first for k, (first, _) in known.items()})]
        results = {
            k: a if is_same(a, b) else selected(condition, a, b) for k, (a, b) in known.items()
        }
        kept = list(dict.fromkeys(pair for k, pair in pairs.items() if k not in results))
        if not kept:
            return results
        merged = {
            (x, y): extent
            for k, (a, b) in pairs.items()
            for x, y, extent in zip(a.shape, b.shape, node.types[k].shape, strict=True)
            if x != y
        }
        branch = _changed(
            node,
            condition=condition,
            operands=passed,
            then=_giving(then, tuple(a for a, _ in kept)),
            otherwise=_giving(otherwise, tuple(b for _, b in kept)),
            sizes=tuple(merged.values()),
        )
        return {k: results.get(k) or branch.output(kept.index(pairs[k])) for k in used}

    def _may_fail(self, value: Value) -> bool:
        cone = Graph(self._uses.graph.inputs, (value,))
        return not all(isinstance(node, _NEVER_FAILS) for node in cone.nodes)

    def _loop(self, node: Loop) -> Results:
        (uses,), count, facts = self._uses.bodies[node], len(node.types), self._facts
        carried = [k for k in range(count) if node.body.inputs[k] in uses.values]
        starts = {k: self._new[node.operands[k]] for k in carried}
        operands = self._operands(node, count)
        if node.trips is not None:
            facts = attrs.evolve(facts, trips=((node.counter, node.trips), *facts.trips))
        body = self._body(uses, carried, operands, facts, {}, carried)
        inputs = dict(zip(carried, body.inputs, strict=False))
        following = dict(zip(carried, body.outputs, strict=True))
        steady = {
            k: start
            for k, start in starts.items()
            if start.type == inputs[k].type
            and (
                following[k] is inputs[k]
                or (scalar_constant(start) and is_same(start, following[k]))
            )
        }
        tested = node.tested
        if tested and 0 in steady:
            flag = scalar_constant(steady[0])
            if flag and flag.array and node.trips is not None:
                tested = False
            else:
                del steady[0]
        if len(steady) == len(carried):
            return steady
        used = self._used_results(node)
        if steady.keys() >= {*used}:  # its test may fail, or never end it
            del steady[_cheapest({k: steady[k] for k in used})]
        kept = [k for k in carried if k not in steady]
        order = [*kept, *steady]
        if steady:
            taken = (*(inputs[k] for k in order), *body.inputs[len(carried) :])
            body = Graph(taken, tuple(following[k] for k in kept), body.sizes)
        given = (*(starts[k] for k in order), *_passed(operands))
        loop = _changed(node, body=body, operands=given, tested=tested)
        return steady | dict(zip(kept, loop.outputs, strict=True))


def _passed(operands: Mapping[int, Value]) -> tuple[Value, ...]:
    """The operands that a region still takes: each only once, and no scalar constant."""
    return tuple(value for value in dict.fromkeys(operands.values()) if not scalar_constant(value))


def _outside(value: Value, body: Graph, operands: Sequence[Value]) -> Value | None:
    """What a value of a body is outside it, if the body does not compute it."""
    if value in body.inputs:
        return operands[body.inputs.index(value)]
    return value if scalar_constant(value) else None


def _cheapest(results: Results) -> int:
    return min(results, key=lambda k: len(results[k].shape))


def _inlined(body: Graph, operands: Sequence[Value]) -> tuple[Value, ...]:
    return body.rewrite(folded, operands).outputs


def _giving(body: Graph, outputs: tuple[Value, ...]) -> Graph:
    return body if outputs == body.outputs else attrs.evolve(body, outputs=outputs)


def _changed(node: Control, **fields: object) -> Control:
    """The node itself if it has these fields already, so that a round can tell that it is done."""
    if all(getattr(node, name) == field for name, field in fields.items()):
        return node
    return attrs.evolve(node, **fields)
