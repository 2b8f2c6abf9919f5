"""Trace with symbolic sizes, and tell which shapes the resulting graph is right for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import attrs

from treadle._errors import InputError, IRError
from treadle.ir import (
    Index,
    Shape,
    Size,
    evaluate_index,
    format_index,
    format_shape,
    nonnegative,
    subexpressions,
    substitute,
    terms,
)
from treadle.ir._indices._index import from_terms
from treadle.ir._indices._sizes import Guard, SizeScope
from treadle.runtime._shortage import reports_shortage

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
Symbols: TypeAlias = Mapping[tuple[int, int], str]  # a label for some axes of some arguments
T = TypeVar("T")


@attrs.frozen
class ShapePattern:
    """The shapes of arguments that a graph is right for."""

    shapes: tuple[Shape, ...]
    """Each argument's shape, in terms of `sizes`."""
    sizes: tuple[Size, ...]
    """The graph's sizes."""
    _guards: tuple[Guard, ...]

    def match(self, shapes: Shapes) -> tuple[int, ...] | None:
        """The values of the sizes, or None if the graph cannot serve these shapes."""
        values: dict[Size, int] = {}
        derived = set()
        for pattern, shape in zip(self.shapes, shapes, strict=True):
            if len(pattern) != len(shape):
                return None
            for extent, length in zip(pattern, shape, strict=True):
                if isinstance(extent, int):
                    if extent != length:
                        return None
                elif not isinstance(extent, Size):
                    derived.add((extent, length))
                elif values.setdefault(extent, length) != length:
                    return None
        if all(evaluate_index(extent, values) == length for extent, length in derived) and all(
            guard.holds(values) for guard in self._guards
        ):
            return tuple(values[size] for size in self.sizes)
        return None

    def _mismatch(self, shapes: Shapes, titles: Sequence[str]) -> str:
        """Why shapes do not match."""
        values: dict[Size, int] = {}
        for pattern, shape in zip(self.shapes, shapes, strict=True):
            for extent, length in zip(pattern, shape, strict=False):
                if isinstance(extent, Size) and len(pattern) == len(shape):
                    values.setdefault(extent, length)
        for title, pattern, shape in zip(titles, self.shapes, shapes, strict=True):
            problem = f"{title} has shape {shape}, but the graph takes {format_shape(pattern)}"
            if len(pattern) != len(shape):
                return problem
            used = [size for size in _sizes_in(pattern) if size in values]
            filled = [substitute(extent, values) for extent in pattern]
            if any(isinstance(e, int) and e != n for e, n in zip(filled, shape, strict=True)):
                return problem + "".join(f", with {s.label} = {values[s]}" for s in used)
        failed = next(guard for guard in self._guards if not guard.holds(values))
        found = ", ".join(f"{size.label} = {values[size]}" for size in _sizes_in([failed.index]))
        return f"the graph was traced for sizes where {describe_guard(failed)}, but {found}"


def describe_guard(guard: Guard, labels: Mapping[Size, str] | None = None) -> str:
    """The guard as a comparison with no negative term, such as `m >= n + 1`."""
    if guard.equality:
        relation = "==" if guard.outcome else "!="
    else:
        relation = ">=" if guard.outcome else "<"
    left = from_terms(term for term in terms(guard.index) if term[1] > 0)
    return f"{format_index(left, labels)} {relation} {format_index(left - guard.index, labels)}"


def _sizes_in(indices: Iterable[Index]) -> list[Size]:
    parts = (part for index in indices for part in subexpressions(index))
    return list(dict.fromkeys(part for part in parts if isinstance(part, Size)))


def pattern_of(shapes: Sequence[Shape], sizes: tuple[Size, ...]) -> ShapePattern:
    """The pattern of a graph's arguments, with the guards of any trace that its sizes are from."""
    extents = [extent for shape in shapes for extent in shape]
    for size in sizes:
        if not isinstance(size, Size):
            raise IRError(f"a graph's sizes are each a Size, not {size!r}")
        if size not in extents:
            raise IRError(
                f"the size {size.label!r} is not an axis of any argument, so no call could give"
                " it a value"
            )
    scopes = dict.fromkeys(size._scope for size in sizes)
    guards = tuple(guard for scope in scopes if scope for guard in scope.guards)
    for size in _sizes_in([*extents, *(guard.index for guard in guards)]):
        if size not in sizes:
            raise IRError(f"the graph uses the size {size.label!r}; list it in the graph's sizes")
    return ShapePattern(tuple(shapes), sizes, guards)


@reports_shortage
def trace_shapes(
    shapes: Shapes,
    symbols: Symbols,
    trace: Callable[[tuple[Shape, ...], tuple[Size, ...]], T],
    *,
    may_repeat: Callable[[], bool] = lambda: True,
) -> tuple[T, ShapePattern]:
    """Call `trace(shapes, sizes)` with some extents symbolic; give its result and its pattern.

    `symbols` has a label for each `(argument, axis)` that becomes a size, and equal labels share
    one. Each question that `trace` asks about a size becomes a guard in the pattern. If the answers
    show that a size follows from the others, `trace` is called again without that size, unless
    `may_repeat()` is false.
    """
    # Fusion and addressing depend on equal extents being spelled alike, as `past + length` and
    # the total are after the second trace. For the same reason, a slice whose length must equal
    # some extent is taken to be in range, under a guard.
    scope, labelled = SizeScope(), dict[str, Size]()
    for (argument, axis), label in symbols.items():
        if argument not in range(len(shapes)) or axis not in range(len(shapes[argument])):
            raise InputError(f"{label!r} is at {(argument, axis)}, which is no axis of {shapes}")
        length = shapes[argument][axis]
        if label not in labelled:
            labelled[label] = scope.size(label, length)
        elif (first := scope.examples[labelled[label]]) != length:
            raise InputError(f"the axes labelled {label!r} have the lengths {first} and {length}")
    symbolic: tuple[Shape, ...] = tuple(
        tuple(labelled[symbols[k, a]] if (k, a) in symbols else n for a, n in enumerate(shape))
        for k, shape in enumerate(shapes)
    )
    sizes = tuple(labelled.values())
    while True:
        result = trace(symbolic, sizes)
        equalities = [g.index for g in scope.guards if g.equality and g.outcome]
        compared = {part for zero in equalities for part in subexpressions(zero)}
        learned, decided = _learn(equalities), (compared & scope.clamps) - scope.decided
        if not (learned or decided) or not may_repeat():
            scope.closed = True
            return result, ShapePattern(symbolic, sizes, tuple(scope.guards))
        symbolic = tuple(tuple(substitute(e, learned) for e in shape) for shape in symbolic)
        sizes = tuple(size for size in sizes if size not in learned)
        scope.decided = {substitute(least, learned) for least in scope.decided | decided}
        scope.guards.clear()


def _learn(equalities: Iterable[Index]) -> dict[Size, Index]:
    """The sizes that follow from the others, given indices that are zero."""
    learned: dict[Size, Index] = {}
    for zero in equalities:
        if found := _solve(substitute(zero, learned)):
            learned = {size: substitute(value, found) for size, value in learned.items()} | found
    return learned


def _solve(zero: Index) -> dict[Size, Index]:
    if any(not isinstance(atom, Size) for atoms, _ in terms(zero) for atom in atoms):
        return {}
    for atoms, coefficient in reversed(terms(zero)):
        if len(atoms) == 1 and isinstance(size := atoms[0], Size):
            multiple = size * coefficient - zero
            if all(size not in part and c % coefficient == 0 for part, c in terms(multiple)):
                value = from_terms((part, c // coefficient) for part, c in terms(multiple))
                if nonnegative(value):
                    return {size: value}
    return {}
