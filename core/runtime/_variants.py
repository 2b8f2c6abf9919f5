"""Keep the programs of one function or model, and choose the one that serves a call."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import attrs

from treadle._errors import InputError, near_match
from treadle._forks import ProcessLock
from treadle.runtime._patterns import ShapePattern, Shapes, Symbols
from treadle.runtime._shortage import reports_shortage

Dynamic: TypeAlias = bool | Mapping[str, int | Sequence[int]] | None
_Axis: TypeAlias = tuple[int, int]  # an argument and one of its axes
T = TypeVar("T")

_KEYS_KEPT = 1024  # a static argument may take a new value in every call
_PROGRAMS_KEPT = 256  # for one key. With `dynamic=False`, every call may bring a new shape.
_SHAPES_KEPT = 1024
_clock = itertools.count()


@attrs.define(eq=False)
class _Variant:
    pattern: ShapePattern
    program: Any
    last_used: int = attrs.Factory(_clock.__next__)


_Match: TypeAlias = tuple[_Variant, tuple[int, ...]]  # with the values of its sizes


def _matches(variants: Sequence[_Variant], shapes: Shapes) -> list[_Match]:
    """The oldest first, so that a shape keeps the program that it has had."""
    found = ((variant, variant.pattern.match(shapes)) for variant in variants)
    return [(variant, sizes) for variant, sizes in found if sizes is not None]


class _Family:
    """The variants for one key. Only `find` may be called without the lock."""

    def __init__(self) -> None:
        self.lock = ProcessLock()
        self.first: Shapes | None = None
        self.varied: set[_Axis] = set()
        self._keep(())

    def _keep(self, variants: tuple[_Variant, ...]) -> None:
        self.variants = variants
        self._matches = functools.lru_cache(_SHAPES_KEPT)(functools.partial(_matches, variants))

    def varying(self, shapes: Shapes) -> set[_Axis]:
        """The axes that have had a second length, counting these shapes."""
        pairs = enumerate(zip(self.first or shapes, shapes, strict=True))
        return self.varied | {
            (k, axis)
            for k, (old, new) in pairs
            for axis, length in enumerate(new)
            if old[axis : axis + 1] != (length,)
        }

    def find(self, shapes: Shapes, holds: Callable[..., bool] | None) -> _Match | None:
        matches = self._matches(shapes)
        for match in tuple(matches):
            variant, sizes = match
            if holds is None or holds(variant.program, sizes):
                variant.last_used = next(_clock)
                if match is not matches[0]:  # the next call is likely to want it too
                    matches[:] = [match, *(other for other in tuple(matches) if other is not match)]
                return match
        return None

    def add(self, variant: _Variant, shapes: Shapes, most_per_shape: int) -> None:
        """If that makes too many, the one that has gone unused for longest is dropped."""
        rivals = [rival for rival, _ in self._matches(shapes)]
        if len(rivals) < most_per_shape:
            rivals = [*self.variants] if len(self.variants) >= _PROGRAMS_KEPT else []
        dropped = min(rivals, key=lambda rival: rival.last_used, default=None)
        self._keep((*(old for old in self.variants if old is not dropped), variant))


class Variants(Generic[T]):
    """The programs of one function or model, each for the shapes that its pattern matches.

    `dynamic` chooses the symbolic axes as it does for `jit`, and may name any of `names`. At most
    `most_per_shape` programs are kept for the same shapes. Threads may use it at once.
    """

    def __init__(
        self, names: Sequence[str], dynamic: Dynamic = None, *, most_per_shape: int = 32
    ) -> None:
        _check_dynamic(dynamic, names)
        self._dynamic, self._most_per_shape = dynamic, most_per_shape
        self._family = functools.lru_cache(_KEYS_KEPT)(lambda key: _Family())

    def get(
        self,
        key: Hashable,
        names: Sequence[str],
        shapes: Shapes,
        make: Callable[[Symbols], tuple[T | None, ShapePattern]],
        *,
        holds: Callable[[T, tuple[int, ...]], bool] | None = None,
    ) -> tuple[T, tuple[int, ...]]:
        """The program for a call, and the values of its sizes.

        `key` is all else that the program depends on, such as dtypes. `names` and `shapes` have an
        item for each array. A program serves if its pattern matches and `holds(program, sizes)`.
        If none does, `make(symbols)` returns a new one and its pattern, as `trace_shapes` does,
        while other threads wait. A program that is None is not kept.
        """
        found = self._family(key).find(shapes, holds)
        variant, sizes = found or self._make(key, names, shapes, make, holds)
        return variant.program, sizes

    def symbols(self, names: Sequence[str], shapes: Shapes) -> Symbols:
        """What `make` would be given if these were the shapes of the first call."""
        return self._symbols(names, shapes, varying=())

    @reports_shortage
    def _make(
        self,
        key: Hashable,
        names: Sequence[str],
        shapes: Shapes,
        make: Callable[[Symbols], tuple[T | None, ShapePattern]],
        holds: Callable[..., bool] | None,
    ) -> _Match:
        # Two threads that came first may each have made a family. By now the cache has chosen one.
        family = self._family(key)
        with family.lock():
            if found := family.find(shapes, holds):
                return found
            varying = family.varying(shapes)
            program, pattern = make(self._symbols(names, shapes, varying))
            if (sizes := pattern.match(shapes)) is None:
                raise InputError(f"make returned a pattern that does not match {shapes}")
            family.varied, family.first = varying, family.first or shapes
            variant = _Variant(pattern, program)
            if program is not None:
                family.add(variant, shapes, self._most_per_shape)
            return variant, sizes

    def _symbols(self, names: Sequence[str], shapes: Shapes, varying: Collection[_Axis]) -> Symbols:
        axes = varying if self._dynamic is None else _named_axes(self._dynamic, names, shapes)
        return {(k, axis): f"n{k}_{axis}" for k, axis in sorted(axes)}


def _listed(axes: Any) -> Sequence[Any]:
    return axes if isinstance(axes, list | tuple | range) else [axes]


def _check_dynamic(dynamic: Dynamic, names: Sequence[str]) -> None:
    if isinstance(dynamic, bool | None):
        return
    if not isinstance(dynamic, Mapping):
        raise InputError(f"dynamic must be True, False or a dict of axes by name, not {dynamic!r}")
    for name, axes in dynamic.items():
        if name not in names:
            raise InputError(
                f"dynamic names {name!r}, which is no argument. {near_match(name, names)}"
            )
        if any(type(axis) is not int for axis in _listed(axes)):
            raise InputError(f"dynamic[{name!r}] must be an axis or a list of axes, not {axes!r}")


def _named_axes(dynamic: Dynamic, names: Sequence[str], shapes: Shapes) -> set[_Axis]:
    found: set[_Axis] = set()
    for k, (name, shape) in enumerate(zip(names, shapes, strict=True)):
        rank = len(shape)
        if isinstance(dynamic, Mapping):
            axes = _listed(dynamic.get(name, ()))
        else:
            axes = range(rank) if dynamic else ()
        for axis in axes:
            if not -rank <= axis < rank:
                raise InputError(f"dynamic names axis {axis} of {name!r}, which has shape {shape}")
            found.add((k, axis % rank))
    return found
