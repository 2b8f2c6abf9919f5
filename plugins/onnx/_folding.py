"""Fold a model's shape arithmetic, so that a Reshape sees extents and not a tensor.

Each element is followed back by itself, for a shape often joins constants, extents and data. It
comes out as a number, as a formula in sizes, or as something that only the program can compute.
"""

import itertools
import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import (
    Array,
    Check,
    Control,
    DType,
    Gather,
    Index,
    Input,
    Iota,
    Map,
    Node,
    Op,
    Reduce,
    Scatter,
    Symbolic,
    Value,
    Var,
    View,
    holds,
    is_run_time,
    sizes_of,
    specialise,
    substitute,
)
from treadle.pipeline import ModelInputs
from treadle.plugins.onnx._size_arithmetic import Number, Ratio, apply_map, python_number

_MOST_FOLDED = 1 << 20  # elements of a constant array that is computed while importing
_MOST_FOLLOWED = 1024  # elements of any other array


@attrs.frozen
class _Element:
    """One element of a value."""

    value: Value
    position: tuple[Index, ...]

    def scalar(self) -> Value:
        return ops.view(self.value, [], lambda _: self.position)


_Found: TypeAlias = Number | _Element
"""What an element holds. If that is not known, it is the element from which it was copied."""
_Steps: TypeAlias = Generator[_Element, _Found, _Found | None]
"""Yields the elements that it needs, and is sent what they hold. None means that it cannot tell."""


class Folder:
    """Evaluates values while importing. With `prefers_guards`, small data counts as known too."""

    def __init__(
        self, weights: Mapping[str, Array], inputs: ModelInputs, *, prefers_guards: bool = False
    ) -> None:
        self._weights, self._inputs, self._prefers_guards = weights, inputs, prefers_guards
        self._arrays: dict[Value, Array] = {}
        self._constants: dict[Node, bool] = {}
        self._found: dict[_Element, _Found] = {}
        self.has_deferred = False
        """Whether some number has been left for the program to compute."""

    def numbers(self, value: Value) -> list[Any]:
        """Each element as an index or a float, or else as a value of rank 0."""
        numbers: list[Any] = []
        for element in _elements(value):
            found = self._follow(element)
            if isinstance(found, _Element | Ratio):
                found = found if isinstance(found, _Element) else element
                numbers.append(self._deferred(found.scalar()))
            else:
                numbers.append(found)
        return numbers

    def _deferred(self, scalar: Value) -> Value | int | float:
        self.has_deferred = True
        if self._prefers_guards:
            try:
                return python_number(self._inputs.specialise(scalar))
            except UnsupportedError:
                pass
        return scalar

    def integers(self, value: Value) -> list[Index | Value]:
        """`numbers`, for a shape, an axis or a bound. The values among them are int64."""
        if value.dtype.kind not in "iu":
            raise UnsupportedError(f"a shape, axis or bound must be an integer, not {value.dtype}")
        return [
            ops.cast(n, DType.INT64) if isinstance(n, Value) else n for n in self.numbers(value)
        ]

    def extents(self, value: Value) -> list[Index]:
        """`integers`, with a difference of two run-time sizes for each that the data decides."""
        return [_signed(n) if isinstance(n, Value) else n for n in self.integers(value)]

    def repeated_integer(self, vector: Value) -> int | None:
        """The integer that fills a vector, if one is known to, whatever the vector's length."""
        found = self._follow(_Element(vector, (Var(vector.shape[0]),)))
        return found if isinstance(found, int) else None

    def is_data(self, value: Value) -> bool:
        """Whether it takes more than constants and shapes to tell what a value holds."""
        if self._is_constant(value):
            return False
        count = value.type.size
        if is_run_time(count) or not holds(_MOST_FOLLOWED - count):
            return True
        return any(isinstance(self._follow(element), _Element) for element in _elements(value))

    def constant(self, value: Value) -> Array:
        """What a value holds in this call. The program then serves only calls that agree."""
        if self._is_constant(value):
            return np.asarray(self._array(value))
        if self.is_data(value):
            return self._inputs.specialise(value)
        numbers = [_concrete(self._follow(element)) for element in _elements(value)]
        return np.array(numbers, value.dtype.numpy).reshape([*map(specialise, value.shape)])

    def _is_constant(self, value: Value) -> bool:
        pending, known = [value.node], self._constants
        while pending:
            if (node := pending[-1]) in known:
                pending.pop()
            elif isinstance(node, Input):
                known[node] = node.fixed
            elif isinstance(node, Control) or any(known.get(v.node) is False for v in node.inputs):
                known[node] = False
            elif missing := next((v.node for v in node.inputs if v.node not in known), None):
                pending.append(missing)
            else:
                known[node] = not sizes_of(node)
        return known[value.node]

    def _array(self, value: Value) -> Array:
        pending = [value]
        while pending:
            node = pending[-1].node
            if pending[-1] in self._arrays:
                pending.pop()
            elif isinstance(node, Input):
                self._arrays[pending[-1]] = self._weights[node.label]
            elif missing := [operand for operand in node.inputs if operand not in self._arrays]:
                pending += missing
            else:
                _refuse_large(specialise(node.types[0].size), _MOST_FOLDED)
                results = node.evaluate([self._arrays[operand] for operand in node.inputs], {})
                self._arrays.update(zip(node.outputs, results, strict=True))
        return self._arrays[value]

    def _follow(self, start: _Element) -> _Found:
        """Runs `_steps` without recursion, since a chain of nodes may be of any length."""
        # What is proved of a run-time size may hold only in the branch that asks, so is not kept.
        passing: dict[_Element, _Found] = {}
        stack = [(start, self._steps(start))]
        found: Any = None
        while stack:
            element, steps = stack[-1]
            try:
                wanted = steps.send(found)
            except StopIteration as stop:
                found = element if stop.value is None else stop.value
                if passing or (isinstance(found, Symbolic) and is_run_time(found)):
                    passing[element] = found
                else:
                    self._found[element] = found
                stack.pop()
            else:
                if (found := self._found.get(wanted, passing.get(wanted))) is None:
                    stack.append((wanted, self._steps(wanted)))
        result: _Found = found
        return result

    def _steps(self, element: _Element) -> _Steps:
        value, node, at = element.value, element.value.node, element.position
        places = tuple(place for place in at if isinstance(place, int))
        if len(places) == len(at) and not isinstance(node, View) and self._is_constant(value):
            return python_number(np.asarray(self._array(value))[places])
        match node:
            case Iota(axes, index):
                return substitute(index, dict(zip(axes, at, strict=True)))
            case View(source):
                inner, mask = node.locate(at)
                if any(holds(-1 - condition) for condition in mask):
                    return python_number(np.zeros((), value.dtype.numpy))
                return (yield _Element(source, inner)) if all(map(holds, mask)) else None
            case Map():
                return (yield from _mapped(node, at))
            case Check(checked, condition):
                if (yield _Element(condition, at)) is True:
                    return (yield _Element(checked, at))
            case ops.Concat(parts, axis):
                place = at[axis]
                for part in parts:
                    if holds(part.shape[axis] - 1 - place):
                        return (yield _Element(part, (*at[:axis], place, *at[axis + 1 :])))
                    if not holds(place := place - part.shape[axis]):
                        break
            case Gather(table, indices, axis):
                end = axis + len(indices.shape)
                pick = _in_range((yield _Element(indices, at[axis:end])), table.shape[axis])
                if pick is not None:
                    return (yield _Element(table, (*at[:axis], pick, *at[end:])))
            case Scatter(op=None) if len(at) == 1 and len(places) == 1:
                return (yield from _scattered(node, places[0]))
            case Reduce(ops.Fold(op), (source,), axes):
                return (yield from _folded(op, source, axes, at))
        return None


def _mapped(node: Map, at: tuple[Index, ...]) -> _Steps:
    operands: list[Number] = []
    for operand in node.operands:
        if isinstance(found := (yield _Element(operand, at)), _Element):
            return None
        if node.op is Op.SELECT:
            return (yield _Element(node.operands[1 if found else 2], at))
        operands.append(found)
    return apply_map(node, operands)


def _in_range(pick: _Found, extent: Index) -> Index | None:
    """A gather's index, counted from the front, if it is known and sure to be in range."""
    if not isinstance(pick, int | Symbolic):
        return None
    place = pick if holds(pick) else pick + extent
    return place if holds(place) and holds(extent - 1 - place) else None


def _scattered(node: Scatter, place: int) -> _Steps:
    (extent,), (count,) = node.base.shape, node.updates.shape
    if not isinstance(extent, int) or not isinstance(count, int) or count > _MOST_FOLLOWED:
        return None
    source = _Element(node.base, (place,))
    for step in range(count):
        pick = _in_range((yield _Element(node.indices, (step,))), extent)
        if not isinstance(pick, int):
            return None
        if pick == place:
            source = _Element(node.updates, (step,))
    return (yield source)


def _folded(op: Op, source: Value, axes: Sequence[int], at: tuple[Index, ...]) -> _Steps:
    """Floats are left out, since their result depends on the order."""
    count = math.prod(source.shape[axis] for axis in axes)
    if source.dtype.kind == "f" or not isinstance(count, int) or not 0 < count <= _MOST_FOLLOWED:
        return None
    kept = iter(at)
    ranges: list[Sequence[Index]] = [
        range(specialise(extent)) if axis in axes else [next(kept)]
        for axis, extent in enumerate(source.shape)
    ]
    combine, total = Map(op, (source, source)), None
    for position in itertools.product(*ranges):
        if isinstance(found := (yield _Element(source, position)), _Element):
            return None
        if (total := found if total is None else apply_map(combine, [total, found])) is None:
            return None
    return total


def _elements(value: Value) -> list[_Element]:
    shape = [*map(specialise, value.shape)]
    _refuse_large(math.prod(shape), _MOST_FOLLOWED)
    return [_Element(value, position) for position in np.ndindex(*shape)]


def _refuse_large(count: int, limit: int) -> None:
    if count > limit:
        raise UnsupportedError(
            f"a shape, bound or condition comes from an array of {count} elements, which is"
            f" above the limit of {limit}"
        )


def _concrete(found: _Found) -> int | float:
    assert not isinstance(found, _Element)
    if isinstance(found, Ratio):
        return specialise(found.numerator) / specialise(found.denominator)
    return specialise(found) if isinstance(found, Symbolic) else found


def _signed(number: Value) -> Index:
    above = ops.elementwise(Op.MAX, number, 0)
    below = ops.elementwise(Op.NEG, ops.clip(number, 1 - 2**63, 0))
    return ops.run_time_size(above, "above") - ops.run_time_size(below, "below")
