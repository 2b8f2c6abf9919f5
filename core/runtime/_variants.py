"""Choose, or trace and compile, the program that serves the shapes of a call."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import attrs

from treadle._forks import ProcessLock
from treadle.ir import (
    Index,
    Shape,
    Size,
    evaluate_index,
    nonnegative,
    subexpressions,
    substitute,
    terms,
)
from treadle.ir._indices._index import from_terms
from treadle.ir._indices._sizes import Guard, SizeScope
from treadle.runtime._contents import ContentGuard

Place: TypeAlias = tuple[int, int]  # an argument and one of its axes
Shapes: TypeAlias = tuple[tuple[int, ...], ...]
T = TypeVar("T")

PROGRAMS_KEPT = 256  # for one signature. With `dynamic=False`, every call may bring a new shape.
_BY_CONTENTS_KEPT = 32  # an input may take a new value in every call


@attrs.frozen
class Pattern:
    """The shapes that a graph is right for."""

    shapes: tuple[Shape, ...]
    sizes: tuple[Size, ...]
    guards: tuple[Guard, ...]
    contents: tuple[ContentGuard, ...] = ()

    def admits(self, arguments: Sequence[Any], sizes: tuple[int, ...]) -> bool:
        """Whether arguments of matching shapes hold the values that the graph relies on."""
        values = dict(zip(self.sizes, sizes, strict=True))
        return all(guard.holds(arguments, values) for guard in self.contents)

    def match(self, shapes: Shapes) -> tuple[int, ...] | None:
        """The values of the sizes, or None if the graph cannot serve these shapes."""
        values: dict[Size, int] = {}
        derived = set()
        for pattern, shape in zip(self.shapes, shapes, strict=True):
            for extent, length in zip(pattern, shape, strict=True):
                if isinstance(extent, int):
                    if extent != length:
                        return None
                elif not isinstance(extent, Size):
                    derived.add((extent, length))
                elif values.setdefault(extent, length) != length:
                    return None
        if all(evaluate_index(extent, values) == length for extent, length in derived) and all(
            guard.holds(values) for guard in self.guards
        ):
            return tuple(values[size] for size in self.sizes)
        return None


def trace_shapes(
    shapes: Shapes,
    symbols: Mapping[Place, str],
    trace: Callable[[tuple[Shape, ...], tuple[Size, ...]], T],
    may_repeat: Callable[[], bool] = lambda: True,
) -> tuple[T, Pattern]:
    """Trace with a size at each place in `symbols`; places with one label share a size.

    If the trace finds that a size must equal a constant, another size or a sum such as
    `past + length`, it runs again knowing that, since fusion and addressing depend on equal
    extents being spelled alike. For the same reason, a slice whose length must equal some
    extent is taken to be in range, under a guard. A trace that had side effects runs only once.
    """
    scope, labelled = SizeScope(), dict[str, Size]()
    for (argument, axis), label in symbols.items():
        if label not in labelled:
            labelled[label] = scope.size(label, shapes[argument][axis])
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
            return result, Pattern(symbolic, sizes, tuple(scope.guards))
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


@attrs.define
class Variants(Generic[T]):
    """The programs for one signature: the same dtypes, ranks and static arguments."""

    programs: list[tuple[Pattern, T]] = attrs.Factory(list)
    first: Shapes | None = None
    varied: set[Place] = attrs.Factory(set)
    lock: ProcessLock = attrs.Factory(ProcessLock)
    _recent: dict[Hashable, tuple[Pattern, T, tuple[int, ...]]] = attrs.Factory(dict)

    def varying(self, shapes: Shapes) -> Collection[Place]:
        """The axes that have had a second length, counting these shapes."""
        pairs = enumerate(zip(self.first or shapes, shapes, strict=True))
        return self.varied | {
            (k, a) for k, (old, new) in pairs for a, n in enumerate(new) if n != old[a]
        }

    @property
    def reads_contents(self) -> bool:
        """Whether shapes alone may be too little to choose a program."""
        return any(pattern.contents for pattern, _ in self.programs)

    def note(self, shapes: Shapes) -> None:
        self.varied, self.first = set(self.varying(shapes)), self.first or shapes

    def get(
        self, shapes: Shapes, make: Callable[[], tuple[Pattern, T]], arguments: Sequence[Any] = ()
    ) -> tuple[T, tuple[int, ...]]:
        """The program for a call, and its sizes. Older programs keep serving their shapes."""
        found = self._recent.get(shapes)
        if found and (not found[0].contents or found[0].admits(arguments, found[2])):
            return found[1:]
        with self.lock():
            if not (found := self._search(shapes, arguments)):
                pattern, program = make()
                sizes = pattern.match(shapes)
                assert sizes is not None, "a trace must serve the shapes that it was made from"
                self.programs.append((pattern, program))
                self.note(shapes)
                self._forget()
                found = pattern, program, sizes
            if len(self._recent) >= 1024:
                self._recent.clear()
            self._recent[shapes] = found
            return found[1:]

    def _search(
        self, shapes: Shapes, arguments: Sequence[Any]
    ) -> tuple[Pattern, T, tuple[int, ...]] | None:
        for position, (pattern, program) in enumerate(self.programs):
            sizes = pattern.match(shapes)
            if sizes is not None and pattern.admits(arguments, sizes):
                if pattern.contents:  # so that the one unused for longest comes first
                    self.programs.append(self.programs.pop(position))
                return pattern, program, sizes
        return None

    def _forget(self) -> None:
        by_contents = [k for k, (pattern, _) in enumerate(self.programs) if pattern.contents]
        if len(by_contents) > _BY_CONTENTS_KEPT:
            del self.programs[by_contents[0]]
            self._recent.clear()
        elif len(self.programs) > PROGRAMS_KEPT:
            del self.programs[0]
            self._recent.clear()
