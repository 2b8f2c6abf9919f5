"""Choose, or trace and compile, the program that serves the shapes of a call."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import attrs

from treadle.ir import Index, Shape, Size, terms
from treadle.ir._sizes import Guard, SizeScope
from treadle.runtime._contents import ContentGuard

Place: TypeAlias = tuple[int, int]  # an argument and one of its axes
Shapes: TypeAlias = tuple[tuple[int, ...], ...]
T = TypeVar("T")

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
        for pattern, shape in zip(self.shapes, shapes, strict=True):
            for extent, length in zip(pattern, shape, strict=True):
                if length != (
                    values.setdefault(extent, length) if isinstance(extent, Size) else extent
                ):
                    return None
        if all(guard.holds(values) for guard in self.guards):
            return tuple(values[size] for size in self.sizes)
        return None


def trace_shapes(
    shapes: Shapes,
    symbols: Mapping[Place, str],
    trace: Callable[[tuple[Shape, ...], tuple[Size, ...]], T],
) -> tuple[T, Pattern]:
    """Trace with a size at each place in `symbols`; places with one label share a size.

    If the trace finds that a size must equal another or a constant, it runs again knowing that,
    since fusion and addressing depend on equal extents being spelled alike.
    """
    while True:
        scope, sizes = SizeScope(), dict[str, Size]()
        for (argument, axis), label in symbols.items():
            if label not in sizes:
                sizes[label] = scope.size(label, shapes[argument][axis])
        symbolic: tuple[Shape, ...] = tuple(
            tuple(sizes[symbols[k, a]] if (k, a) in symbols else n for a, n in enumerate(shape))
            for k, shape in enumerate(shapes)
        )
        result = trace(symbolic, tuple(sizes.values()))
        scope.closed = True
        merged = dict(symbols)
        for guard in scope.guards:
            if guard.equality and guard.outcome:
                merged = _learn(merged, guard.index)
        if merged == symbols:
            return result, Pattern(symbolic, tuple(sizes.values()), tuple(scope.guards))
        symbols = merged


def _learn(symbols: dict[Place, str], zero: Index) -> dict[Place, str]:
    parts = [(atoms, coefficient) for atoms, coefficient in terms(zero) if atoms]
    match parts:
        case [((Size(label),), _)]:
            return {place: name for place, name in symbols.items() if name != label}
        case [((Size(kept),), a), ((Size(dropped),), b)] if a == -b and len(terms(zero)) == 2:
            return {place: kept if name == dropped else name for place, name in symbols.items()}
    return symbols


@attrs.define
class Variants(Generic[T]):
    """The programs for one signature: the same dtypes, ranks and static arguments."""

    programs: list[tuple[Pattern, T]] = attrs.Factory(list)
    first: Shapes | None = None
    varied: set[Place] = attrs.Factory(set)
    lock: threading.RLock = attrs.Factory(threading.RLock)
    _recent: dict[Hashable, tuple[Pattern, T, tuple[int, ...]]] = attrs.Factory(dict)

    def varying(self, shapes: Shapes) -> Collection[Place]:
        """The axes that have had a second length, counting these shapes."""
        pairs = enumerate(zip(self.first or shapes, shapes, strict=True))
        return self.varied | {
            (k, a) for k, (old, new) in pairs for a, n in enumerate(new) if n != old[a]
        }

    def note(self, shapes: Shapes) -> None:
        self.varied, self.first = set(self.varying(shapes)), self.first or shapes

    def get(
        self, shapes: Shapes, make: Callable[[], tuple[Pattern, T]], arguments: Sequence[Any] = ()
    ) -> tuple[T, tuple[int, ...]]:
        """The program for a call, and its sizes. Older programs keep serving their shapes."""
        found = self._recent.get(shapes)
        if found and (not found[0].contents or found[0].admits(arguments, found[2])):
            return found[1:]
        with self.lock:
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
