"""The `dynamic` argument of `jit` and `load`: which axes become symbolic."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from treadle._errors import InputError, near_match
from treadle.runtime._variants import Place, Shapes, Variants

Dynamic: TypeAlias = bool | Mapping[str, int | Sequence[int]] | None


def _axes(selection: int | Sequence[int]) -> Sequence[int]:
    return selection if isinstance(selection, list | tuple | range) else [selection]  # type: ignore[list-item]


def check_dynamic(dynamic: Dynamic, names: Sequence[str]) -> None:
    if not isinstance(dynamic, bool | Mapping | None):
        raise InputError(f"dynamic must be True, False or a dict of axes by name, not {dynamic!r}")
    for name, selection in dynamic.items() if isinstance(dynamic, Mapping) else ():
        if name not in names:
            raise InputError(
                f"dynamic names {name!r}, which is no argument. {near_match(name, names)}"
            )
        if any(type(axis) is not int for axis in _axes(selection)):
            raise InputError(
                f"dynamic[{name!r}] must be an axis or a list of axes, not {selection!r}"
            )


def dynamic_places(
    dynamic: Dynamic, names: Sequence[str], shapes: Shapes, seen: Variants[Any]
) -> list[Place]:
    """The axes to trace symbolically. `names` has the name of each array's argument."""
    if dynamic is None:
        return sorted(seen.varying(shapes))
    places: set[Place] = set()
    for k, (name, shape) in enumerate(zip(names, shapes, strict=True)):
        rank = len(shape)
        for axis in (
            _axes(dynamic.get(name, ())) if isinstance(dynamic, Mapping) else range(rank * dynamic)
        ):
            if not -rank <= axis < rank:
                raise InputError(f"dynamic names axis {axis} of {name!r}, which has shape {shape}")
            places.add((k, axis % rank))
    return sorted(places)
