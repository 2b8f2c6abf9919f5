"""Choose, or trace and compile, the program that serves the shapes of a call."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

import attrs

from treadle.ir import Index, Shape, Size, terms
from treadle.ir._sizes import Guard, SizeScope

Place: TypeAlias = tuple[int, int]  # an argument and one of its axes
Shapes: TypeAlias = tuple[tuple[int, ...], ...]
T = TypeVar("T")


@attrs.frozen
class Pattern:
    """The shapes that a graph is right for."""

    shapes: tuple[Shape, ...]
    sizes: tuple[Size, ...]
    guards: tuple[Guard, ...]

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
    _recent: dict[Hashable, tuple[T, tuple[int, ...]]] = attrs.Factory(dict)

    def varying(self, shapes: Shapes) -> Collection[Place]:
        """The axes that have had a second length, counting these shapes."""
        pairs = enumerate(zip(self.first or shapes, shapes, strict=True))
        return self.varied | {
            (k, a) for k, (old, new) in pairs for a, n in enumerate(new) if n != old[a]
        }

    def note(self, shapes: Shapes) -> None:
        self.varied, self.first = set(self.varying(shapes)), self.first or shapes

    def get(
        self, shapes: Shapes, make: Callable[[], tuple[Pattern, T]]
    ) -> tuple[T, tuple[int, ...]]:
        """The program for the shapes, and its sizes. Older programs keep serving their shapes."""
        if found := self._recent.get(shapes):
            return found
        with self.lock:
            if not (found := _search(self.programs, shapes)):
                self.programs.append(make())
                self.note(shapes)
                found = _search(self.programs[-1:], shapes)
                assert found, "a trace must serve the shapes that it was made from"
            if len(self._recent) >= 1024:
                self._recent.clear()
            self._recent[shapes] = found
            return found


def _search(
    programs: Sequence[tuple[Pattern, T]], shapes: Shapes
) -> tuple[T, tuple[int, ...]] | None:
    for pattern, program in programs:
        if (sizes := pattern.match(shapes)) is not None:
            return program, sizes
    return None
