"""Keep a graph that was read from text inside its arrays. No front end has vouched for it.

What depends only on the call's sizes is decided now, under guards. What depends on a run-time size
is proved from the loops and stages around it, or else tested when the program runs.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from treadle._errors import InputError
from treadle.ir import (
    Check,
    Composite,
    Cond,
    Constant,
    Control,
    DType,
    Failure,
    Fused,
    Graph,
    Index,
    Input,
    KernelCall,
    Loop,
    Map,
    Mask,
    Node,
    Op,
    Quotient,
    Remainder,
    Requirement,
    Size,
    Stage,
    TensorType,
    Update,
    Value,
    Var,
    View,
    holds,
    is_less,
    is_run_time,
    minimum,
    product,
    sizes_in,
    specialise,
    substitute,
    terms,
)
from treadle.ir._indices._addressing import evaluate_index, evaluate_mask
from treadle.ir._indices._index import extreme, from_terms, nonnegative, subexpressions, variables
from treadle.ir._indices._run_time import region_scope
from treadle.ir._kernels._bounds import check_bounds
from treadle.pipeline._injective import is_injective

_MOST_TRIED = 1 << 24  # places of a view that are tried one by one
_NEGATIVE = "an extent is negative"


def confined(graph: Graph) -> Graph:
    """Refuse a view or an update that strays, and check each access that might."""
    return _Scope((), {}).body(graph)


@attrs.frozen
class _Scope:
    """What is known in a body, and the `tests` that must pass before it runs."""

    facts: Mask
    trips: Mapping[Size, Index]
    """For the counter of each loop around it, the outermost first."""
    tests: dict[Index, Failure] = attrs.Factory(dict)

    def body(self, graph: Graph) -> Graph:
        self._check_extents(*(value.type for value in graph.inputs))
        return graph.rewrite(self._confine)

    def _confine(self, node: Node) -> tuple[Value, ...] | None:
        if isinstance(node, Control):
            return self._region(node).outputs
        self._check_extents(*node.types)
        if isinstance(node, View):
            return (self._view(node),)
        if isinstance(node, Update):
            self._check_update(node)
        elif isinstance(node, KernelCall):
            return attrs.evolve(node, kernel=check_bounds(node.kernel)).outputs
        elif isinstance(node, Composite) and not isinstance(node, Fused):
            self._test_what_it_requires(node)
        bodies = {
            name.lstrip("_"): self.body(field)
            for name, field in node.attributes.items()
            if isinstance(field, Graph)
        }
        return attrs.evolve(node, **bodies).outputs if bodies else None

    def _region(self, node: Control) -> Control:
        extents = (extent for type_ in node.types for extent in type_.shape)
        if isinstance(node, Cond):
            for size in frozenset[Size]().union(*map(sizes_in, extents)) - {
                *node.needs,
                *node.binds,
            }:
                raise InputError(f"the size {size.label!r} leaves the branch that binds it")
        facts, trips = self.facts, self.trips
        if isinstance(node, Stage):
            scope = _Scope(facts + tuple(one.index for one in node.requirements), trips)
            body = scope.body(node.body)
            return Stage(body, node.operands, node.requirements + scope._requirements())
        if isinstance(node, Loop) and node.trips is not None:
            trips = {**trips, node.counter: node.trips}
        return node.with_bodies([_Scope(facts, trips)._tested(body) for body in node.bodies])

    def _requirements(self) -> tuple[Requirement, ...]:
        return tuple(Requirement(index, failure) for index, failure in self.tests.items())

    def _tested(self, graph: Graph) -> Graph:
        """The body of a loop or a branch, inside a stage if it needs tests."""
        body = self.body(graph)
        if not self.tests:
            return body
        flags = (getattr(value.node, "fixed", False) for value in body.inputs)
        inputs = tuple(Input(v.type, f).output() for v, f in zip(body.inputs, flags, strict=True))
        return Graph(inputs, Stage(body, inputs, self._requirements()).outputs, body.sizes)

    def _follows(self, index: Index) -> bool:
        """Whether an index on sizes is zero or more wherever it is used.

        A launch may move out of a loop, past the tests on sizes that it does not use. So a fact
        with other sizes is no help.
        """
        while True:
            facts = (fact for fact in self.facts if sizes_in(fact) <= sizes_in(index))
            if any(nonnegative(index - fact) for fact in (0, *facts)):
                return True
            if not (counters := [size for size in self.trips if size in sizes_in(index)]):
                return not is_run_time(index) and holds(index)
            ranged = substitute(index, {counters[-1]: Var(self.trips[counters[-1]])})
            if (least := extreme(ranged, False)) is None:
                return False
            index = least

    def _test(self, index: Index, failure: Failure, axes: tuple[Var, ...] = ()) -> None:
        """Make sure of `index >= 0`, unless one of the axes is empty."""
        if not self._follows(index):
            unless_empty = product(minimum(axis.extent, 1) for axis in axes)
            self.tests.setdefault(unless_empty * index, failure)

    def _check_extents(self, *types: TensorType) -> None:
        for extent in (e for type_ in types for e in type_.shape if not nonnegative(e)):
            if is_run_time(extent):
                self._test(extent, Failure(_NEGATIVE))
            elif is_less(extent, 0):
                raise InputError(_NEGATIVE)

    def _test_what_it_requires(self, node: Composite) -> None:
        """An op's definition states what it needs of run-time sizes, as when it was first built."""
        if any(is_run_time(extent) for value in node.inputs for extent in value.shape):
            with region_scope() as stated:
                _open_all(attrs.evolve(node))
            for requirement in stated.requirements:
                self._test(requirement.index, requirement.failure)

    def _unsettled(
        self, node: View | Update, shape: tuple[Index, ...], mask: Mask
    ) -> dict[Index, str]:
        """The margins that no test on sizes can cover, each with its message."""
        verb = "a view reads" if isinstance(node, View) else "an update writes"
        left = {}
        for axis, (index, extent) in enumerate(zip(node.indices, shape, strict=True)):
            message = f"{verb} outside axis {axis} of {node.inputs[0].type}"
            for margin in _margins(index, extent):
                if any(nonnegative(margin - fact) for fact in (0, *mask)):
                    continue
                least = extreme(margin, False)
                if not any(map(is_run_time, (margin, *mask, *(a.extent for a in node.axes)))):
                    is_proved = least is not None and not is_less(least, 0)
                    if not (is_proved or _holds_everywhere(node, mask, margin)):
                        raise InputError(message)
                elif least is not None and not mask and _is_reached(margin, least):
                    self._test(least, Failure(message, "IndexError"), node.axes)
                elif least is None or not self._follows(least):
                    left[margin] = message
        return left

    def _view(self, view: View) -> Value:
        """A view that may still stray reads nothing there, and its elements are checked."""
        unsettled = self._unsettled(view, view.source.shape, view.mask)
        if not unsettled:
            return view.output()
        result = attrs.evolve(view, mask=(*view.mask, *unsettled)).output()
        true = Constant(TensorType(DType.BOOL, ()), b"\x01").output()
        for margin, message in unsettled.items():
            strays = View(true, view.axes, (), (*view.mask, -1 - margin)).output()
            result = Check(result, Map(Op.NOT, (strays,)).output(), message, "IndexError").output()
        return result

    def _check_update(self, update: Update) -> None:
        base = update.base.type
        if self._unsettled(update, base.shape, ()):
            raise InputError(f"an update may write outside {base}, and no test on sizes can tell")
        if not (
            is_injective(update.axes, update.indices, self._follows) or _never_collides(update)
        ):
            raise InputError(f"an update of {base} may write two elements to one place")


def _open_all(node: Node) -> None:
    if isinstance(node, Composite):
        with contextlib.suppress(NotImplementedError):  # only a scheduler knows such an op
            for inner in Graph(tuple(dict.fromkeys(node.inputs)), tuple(node.decompose())).nodes:
                _open_all(inner)


def _margins(index: Index, extent: Index) -> Iterator[Index]:
    """What must be zero or more for the index to be in range."""
    yield from (index, extent - 1 - index)
    # The ranges of these assume a divisor, and one of zero gives the index 0 of an empty axis.
    divisions = (part for part in subexpressions(index) if isinstance(part, Quotient | Remainder))
    if not all(nonnegative(part.right - 1) for part in divisions):
        yield extent - 1


def _is_reached(margin: Index, least: Index) -> bool:
    """Whether some element has the margin's lower bound, so that a test of it is exact."""
    falling = {v for atoms, c in terms(margin) if c < 0 for atom in atoms for v in variables(atom)}
    corner = {var: var.extent - 1 if var in falling else 0 for var in variables(margin)}
    return bool(substitute(margin, corner) == least)


def _grid(node: View | Update, indices: tuple[Index, ...]) -> dict[Any, Any]:
    """Every value of the variables in these indices. The sizes involved are specialised."""
    parts = {part: None for index in indices for part in subexpressions(index)}
    axes = [axis for axis in node.axes if axis in parts]
    shape = [specialise(axis.extent) for axis in axes]
    if math.prod(shape) > _MOST_TRIED:
        source = node.inputs[0].type
        if isinstance(node, View):
            raise InputError(f"a view of {source} may read outside it, and needs a mask")
        raise InputError(f"an update of {source} is too large to try, and needs plainer indices")
    grid: dict[Any, Any] = {size: specialise(size) for size in parts if isinstance(size, Size)}
    grid.update(zip(axes, np.indices(shape, sparse=True), strict=True))
    return grid


def _holds_everywhere(node: View | Update, mask: Mask, margin: Index) -> bool:
    """Whether the margin is never negative, by trying each place."""
    if 0 in [specialise(axis.extent) for axis in node.axes]:
        return True
    mask = tuple(c for c in mask if variables(c) & variables(margin) or not variables(c))
    grid = _grid(node, (margin, *mask))
    try:
        return not np.any(evaluate_mask(mask, grid) & (evaluate_index(margin, grid) < 0))
    except OverflowError:
        return False


def _never_collides(update: Update) -> bool:
    """Whether no two elements have the same place, by trying each."""
    # An offset moves all the elements alike, and may hold a run-time size.
    indices = tuple(_without_offset(index) for index in update.indices)
    if any(map(is_run_time, (*indices, *(axis.extent for axis in update.axes)))):
        return False
    shape, grid = [specialise(axis.extent) for axis in update.axes], _grid(update, indices)
    if any(
        extent > 1 and axis not in grid for axis, extent in zip(update.axes, shape, strict=True)
    ):
        return 0 in shape
    places = np.broadcast_arrays(0, *(evaluate_index(index, grid) for index in indices))
    rows = np.stack([place.reshape(-1) for place in places], axis=1)
    return len(np.unique(rows, axis=0)) == math.prod(shape)


def _without_offset(index: Index) -> Index:
    return from_terms(term for term in terms(index) if any(map(variables, term[0])))
