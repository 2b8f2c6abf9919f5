"""Tidy the reductions of a raised loop, and turn those that are matrix products into `MatMul`."""

import collections
import functools
from collections.abc import Collection, Sequence

import attrs

from treadle import ops
from treadle.ir import (
    Check,
    Fused,
    Gather,
    Graph,
    Index,
    Map,
    Node,
    Op,
    Opaque,
    Reduce,
    Value,
    View,
    axes_of,
    flatten,
    product,
    unflatten,
    variables,
)
from treadle.plugins.loops._raising._builder import Builder
from treadle.plugins.loops._raising._costs import SHORT, Estimates

_SUM = ops.Fold(Op.ADD)
_MOST_TERMS = 4  # products in one sum. Each is a kernel to compile.
_MOST_UNROLLED = 8  # ops for each element of a short reduction
_MOST_SIBLINGS = 8  # reductions in one loop nest, as for `merge-reductions`
# With fewer rows, columns or steps of depth than these, packing costs more than tiles save.
_LEAST_SIDE, _LEAST_DEPTH = 4, 8


def with_products(graph: Graph, estimates: Estimates) -> Graph:
    uses = collections.Counter(
        [*graph.outputs, *(v for node in graph.nodes for v in {*node.inputs})]
    )
    folds, new = _Folds(estimates), {value: value for value in graph.inputs}
    for node in graph.nodes:
        rebuilt = node.with_inputs([new[value] for value in node.inputs])
        results = rebuilt.outputs
        if isinstance(rebuilt, Reduce) and isinstance(rebuilt.reducer, ops.Fold):
            results = (folds.reduced(rebuilt.reducer, rebuilt.operands[0], rebuilt.axes),)
        new.update(zip(node.outputs, results, strict=True))
        folds.shared.update(new[value] for value in node.outputs if uses[value] > 1)
    outputs = tuple(_copied(new[value], folds.shared) for value in graph.outputs)
    return _with_siblings_joined(attrs.evolve(graph, outputs=outputs))


def _copied(result: Value, shared: Collection[Value]) -> Value:
    """A transpose of an op that is stored anyway gets its own kernel: one for both is slow."""
    view = result.node
    if not isinstance(view, View) or view.is_reshape or view.source not in shared:
        return result
    return Fused.cut(Graph(view.inputs, (result,)), frozenset()).output()


class _Folds:
    def __init__(self, estimates: Estimates) -> None:
        self._estimates, self._build = estimates, Builder()
        self.shared: set[Value] = set()
        """The values that have several readers, and so must be computed as they stand."""
        self._sources: dict[Value, tuple[ops.Fold, Value, tuple[int, ...]]] = {}

    def reduced(self, fold: ops.Fold, value: Value, axes: tuple[int, ...]) -> Value:
        """A reduction of a reduction is one, over the axes of both."""
        if self._is_fold(value, fold):
            _, source, inner = self._sources[value]
            kept = [axis for axis in range(len(source.shape)) if axis not in inner]
            return self.reduced(fold, source, tuple(sorted((*inner, *(kept[k] for k in axes)))))
        result = self._summed(value, axes) if fold == _SUM else None
        result = (
            result or self._unrolled(fold, value, axes) or Reduce(fold, (value,), axes).output()
        )
        self._sources[result] = fold, value, axes
        return result

    def _unrolled(self, fold: ops.Fold, value: Value, axes: tuple[int, ...]) -> Value | None:
        """A reduction of a few elements, as elementwise ops that fuse with their readers."""
        extents = [value.shape[axis] for axis in axes]
        nodes = Graph(tuple(self._leaves(value)), (value,)).nodes
        length = product(extents)
        if not isinstance(length, int) or not 0 < length <= SHORT or len(nodes) > _MOST_UNROLLED:
            return None
        if any(isinstance(leaf.node, Map | Check | Gather) for leaf in self._leaves(value)):
            return None  # it would have to be stored
        shape = tuple(extent for axis, extent in enumerate(value.shape) if axis not in axes)

        def part(whole: Value, indices: Sequence[Index]) -> Value:
            if isinstance(node := whole.node, Map):
                operands = [part(operand, indices) for operand in node.operands]
                return self._build.shared(node.with_inputs(operands))[0]
            return self._build.view(whole, shape, indices)

        parts = []
        for number in range(length):
            own, kept = iter(unflatten(number, extents)), iter(axes_of(shape))
            parts.append(
                part(value, [next(own if k in axes else kept) for k in range(len(value.shape))])
            )
        return functools.reduce(functools.partial(self._build.map, fold.op), parts)

    def _leaves(self, value: Value) -> set[Value]:
        """What the elementwise ops that only this value needs are made from."""
        if not isinstance(value.node, Map) or value in self.shared:
            return {value}
        return set[Value]().union(*map(self._leaves, set(value.node.operands)))

    def _is_fold(self, value: Value, fold: ops.Fold) -> bool:
        is_own = value in self._sources and value not in self.shared
        return is_own and self._sources[value][0] == fold

    def _operands(self, value: Value, *kinds: Op) -> Sequence[Value]:
        """Those of an op of one of these kinds, if nothing else reads its result."""
        node = value.node
        is_open = isinstance(node, Map) and node.op in kinds and value not in self.shared
        return node.inputs if is_open else ()

    def _terms(self, value: Value, *, negated: bool = False) -> list[tuple[Value, bool]]:
        if self._is_fold(value, _SUM) or not (
            parts := self._operands(value, Op.ADD, Op.SUB, Op.NEG)
        ):
            return [(value, negated)]
        if len(set(parts)) < len(parts):
            return [(value, negated)]
        assert isinstance(value.node, Map)
        *first, last = parts
        found = [term for part in first for term in self._terms(part, negated=negated)]
        return found + self._terms(last, negated=negated != (value.node.op is not Op.ADD))

    def _summed(self, value: Value, axes: tuple[int, ...]) -> Value | None:
        """The sum of a few terms is that of their sums, if each is a product or a sum itself."""
        terms, sums = self._terms(value), []
        if len(terms) > _MOST_TERMS:
            return None
        for term, negated in terms:
            is_sum = self._is_fold(term, _SUM)
            total = self.reduced(_SUM, term, axes) if is_sum else self._product(term, axes)
            if total is None:
                return None
            sums.append(self._build.map(Op.NEG, total) if negated else total)
        return functools.reduce(functools.partial(self._build.map, Op.ADD), sums)

    def _factors(self, value: Value) -> list[Value]:
        parts = self._operands(value, Op.MUL)
        if len(set(parts)) == 1:  # a square stays whole
            return [value]
        return [factor for part in parts for factor in self._factors(part)] if parts else [value]

    def _product(self, value: Value, depth: tuple[int, ...]) -> Value | None:
        """The sum over the depth as a `MatMul`, if the factors fall into two broadcast sides."""
        shape, count = value.shape, self._estimates.elements
        kept = [axis for axis in range(len(shape)) if axis not in depth]
        spans = {f: _axes_used(f).intersection(kept) for f in self._factors(value)}
        widest = max(spans.values(), key=len)
        left = [factor for factor in self._factors(value) if spans[factor] <= widest]
        right = [factor for factor in self._factors(value) if factor not in left]
        other = set[int]().union(*(spans[factor] for factor in right))
        if not right or any(shape[axis] != 1 for axis in set(kept) - widest - other):
            return None
        # The right side is packed, so it must not be windows, which repeat their source.
        is_swapped = max(widest - other, default=-1) > max(other - widest)
        if self._repeats(left if is_swapped else right):
            is_swapped = not is_swapped
        if is_swapped:
            left, right, widest, other = right, left, other, widest
        batch = sorted(widest & other)
        rows, columns = sorted(widest - other), sorted(other - widest)
        m, n, k = (count([shape[axis] for axis in axes]) for axes in (rows, columns, depth))
        if min(m, n) < _LEAST_SIDE or k < _LEAST_DEPTH:
            return None
        singles = [[axis] for axis in batch]
        a, b = (
            self._side(left, [*singles, rows, depth]),
            self._side(right, [*singles, depth, columns]),
        )
        result_shape = tuple(shape[axis] for axis in kept)
        at = dict(zip(kept, axes_of(result_shape), strict=True))
        indices = [
            flatten(tuple(at[axis] for axis in group), tuple(shape[axis] for axis in group))
            for group in (*singles, rows, columns)
        ]
        return self._build.view(ops.MatMul(a, b).output(), result_shape, indices)

    def _repeats(self, factors: Sequence[Value]) -> bool:
        count = self._estimates.elements
        return any(
            count([f.shape[axis] for axis in _axes_used(f)]) > 2 * count(f.node.source.shape)
            for f in factors
            if isinstance(f.node, View)
        )

    def _side(self, factors: Sequence[Value], groups: Sequence[Sequence[int]]) -> Value:
        """The product of the factors, with one axis for each group of their axes."""
        extents = [[factors[0].shape[axis] for axis in group] for group in groups]
        shape = tuple(map(product, extents))
        indices: list[Index] = [0] * len(factors[0].shape)
        for group, own, merged in zip(groups, extents, axes_of(shape), strict=True):
            for axis, index in zip(group, unflatten(merged, own), strict=True):
                indices[axis] = index
        views = [self._build.view(factor, shape, indices) for factor in factors]
        return functools.reduce(functools.partial(self._build.map, Op.MUL), views)


def _axes_used(value: Value) -> set[int]:
    """The axes along which a value may differ."""
    axes = axes_of(value.shape)
    used = set(axes)
    if isinstance(node := value.node, View):
        used = {var for index in node.indices + node.mask for var in variables(index)}
    return {k for k, axis in enumerate(axes) if axis in used and axis.extent != 1}


def _with_siblings_joined(graph: Graph) -> Graph:
    """Reductions that share an op become one, so that the op is sure not to be stored."""
    depths: dict[Node, int] = {}  # those with equally many before them are independent
    families: dict[Node, list[Reduce]] = {}
    by_op: dict[object, list[Reduce]] = {}
    for node in graph.nodes:
        depth = max((depths.get(value.node, 0) for value in node.inputs), default=0)
        depths[node] = depth + isinstance(node, Reduce | Opaque)
        if isinstance(node, Reduce) and not isinstance(node.reducer, ops.Together):
            keys = [(value, node.axes, depth) for value in _computed_inside(node)]
            known = (by_op[key] for key in keys if key in by_op)
            families[node] = next((f for f in known if len(f) < _MOST_SIBLINGS), [])
            families[node].append(node)
            by_op.update(dict.fromkeys(keys, families[node]))
    new = {value: value for value in graph.inputs}
    for node in sorted(graph.nodes, key=lambda n: (depths[n], not isinstance(n, Reduce | Opaque))):
        if len(family := families.get(node, [])) < 2:
            rebuilt = node.with_inputs([new[value] for value in node.inputs])
            new.update(zip(node.outputs, rebuilt.outputs, strict=True))
        elif node is family[0]:
            dtypes = tuple(tuple(value.dtype for value in one.operands) for one in family)
            reducer = ops.Together(tuple(one.reducer for one in family), dtypes)
            operands = tuple(new[value] for one in family for value in one.operands)
            results = Reduce(reducer, operands, family[0].axes).outputs
            new.update(zip((v for one in family for v in one.outputs), results, strict=True))
    return attrs.evolve(graph, outputs=tuple(new[value] for value in graph.outputs))


def _computed_inside(node: Reduce) -> list[Value]:
    found: dict[Value, None] = {}
    pending = list(node.operands)
    while pending:
        if (value := pending.pop()) not in found and isinstance(value.node, Map | Check | Gather):
            found[value] = None
            pending += (part for part in value.node.inputs if part.shape == value.shape)
    return [*found]
