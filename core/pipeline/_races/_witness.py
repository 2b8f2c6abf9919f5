"""Collisions between two accesses, found or ruled out by listing the elements that they touch."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle.ir import Array, Index, Shape, Size, Var, evaluate_index, subexpressions, variables
from treadle.ir._indices._addressing import evaluate_mask
from treadle.pipeline._races._proof import Footprint

_MAX_POINTS = 1 << 16  # a few milliseconds of sorting; more than local memory has elements
_SAMPLE_SIZES = (2, 7, 67, 1031)  # the later ones cross a vector, a warp and a group


@attrs.frozen
class Witness:
    """Two owners, by their row-major numbers, that touch one element when sizes are as given."""

    first: int
    second: int
    element: tuple[int, ...]
    sizes: Mapping[Size, int]


@attrs.frozen(eq=False)
class _Table:
    """The elements that an access touches, in order, with the least and greatest owner of each."""

    keys: Array
    least: Array
    greatest: Array


class Enumerator:
    """Enumerates the accesses of one kernel, each only once."""

    def __init__(self) -> None:
        self._cover = functools.cache(_cover)

    def rules_out(
        self, a: Footprint, b: Footprint, owners: Sequence[Var], shared: frozenset[Var]
    ) -> bool:
        """Whether no two owners that agree on `shared` touch one element."""
        keyed = _ordered(shared & variables(a.offset) & variables(b.offset))
        first, second = (self._cover(footprint, tuple(owners), keyed) for footprint in (a, b))
        return first is not None and second is not None and _collision(first, second) is None

    def witness(
        self,
        a: Footprint,
        b: Footprint,
        shape: Shape,
        owners: Sequence[Var],
        shared: frozenset[Var],
    ) -> Witness | None:
        """A collision among the first values of each variable, for a few sample sizes."""
        axes = [_ordered(_variables(footprint).union(owners)) for footprint in (a, b)]
        keyed = _ordered(shared.intersection(*axes))
        extents = [var.extent for var in axes[0] + axes[1]]
        sizes = _sizes(a.offset, b.offset, *a.facts, *b.facts, *shape, *extents)
        for sample in _SAMPLE_SIZES if sizes else _SAMPLE_SIZES[:1]:
            given = dict.fromkeys(sizes, sample)
            full = {var: max(evaluate_index(var.extent, given), 0) for var in axes[0] + axes[1]}
            radices = {var: full[var] for var in owners}
            keys = {var: min(full[var], _MAX_POINTS) for var in keyed}
            first, second = (
                _tabulate(f, _clip({var: full[var] for var in used}), given, radices, keys)
                for f, used in zip((a, b), axes, strict=True)
            )
            if (found := _collision(first, second)) is not None:
                key, one, other = found
                dimensions = [evaluate_index(extent, given) for extent in shape]
                element = _element(key // math.prod(keys.values()), dimensions)
                return Witness(one, other, element, given)
        return None


def _ordered(unordered: frozenset[Var]) -> tuple[Var, ...]:
    return tuple(sorted(unordered, key=lambda var: var._serial))


def _variables(footprint: Footprint) -> frozenset[Var]:
    return variables(footprint.offset).union(*map(variables, footprint.facts))


def _sizes(*indices: Index) -> list[Size]:
    parts = (part for index in indices for part in subexpressions(index))
    return list(dict.fromkeys(part for part in parts if isinstance(part, Size)))


def _cover(footprint: Footprint, owners: tuple[Var, ...], keyed: tuple[Var, ...]) -> _Table | None:
    """A table of at least what the access touches. A fact too costly to list counts as true."""
    counts = _counts({}, footprint.offset)
    if counts is None:
        return None
    facts = []
    for fact in footprint.facts:
        if (wider := _counts(counts, fact)) is not None:
            counts = wider
            facts.append(fact)
    # Two values of an owner that the access ignores are enough: one differs from any other.
    counts = dict.fromkeys(owners, 2) | counts
    # Both tables must number owners alike. One with a symbolic extent is never listed in full.
    radices = {var: var.extent if isinstance(var.extent, int) else 2 for var in owners}
    if math.prod(counts.values()) > 4 * _MAX_POINTS:
        return None
    keys = {var: counts[var] for var in keyed}
    return _tabulate(Footprint(footprint.offset, tuple(facts)), counts, {}, radices, keys)


def _counts(known: dict[Var, int], index: Index) -> dict[Var, int] | None:
    """`known` and the extents of the index's variables, if they are constant and small."""
    counts = dict(known)
    for var in _ordered(variables(index)):
        if not isinstance(var.extent, int):
            return None
        counts[var] = var.extent
    return None if _sizes(index) or math.prod(counts.values()) > _MAX_POINTS else counts


def _clip(counts: dict[Var, int]) -> dict[Var, int]:
    while math.prod(max(count, 1) for count in counts.values()) > _MAX_POINTS:
        counts[max(counts, key=counts.__getitem__)] //= 2
    return counts


def _tabulate(
    footprint: Footprint,
    counts: Mapping[Var, int],
    sizes: Mapping[Size, int],
    owners: Mapping[Var, int],
    keyed: Mapping[Var, int],
) -> _Table:
    """List the grid `counts`. Variables in `keyed` extend the offset, so they must match too."""
    grid = np.indices(tuple(counts.values()), np.int64).reshape(len(counts), -1)
    values: dict[Any, Any] = {**dict(zip(counts, grid, strict=True))}
    values.update(sizes.items())
    owner = np.zeros(grid.shape[1], np.int64)
    with np.errstate(divide="ignore"):
        key = owner + evaluate_index(footprint.offset, values)
        active = np.broadcast_to(evaluate_mask(footprint.facts, values), key.shape)
    for var, radix in keyed.items():
        key = key * radix + values[var]
    for var, radix in owners.items():
        owner = owner * radix + values[var]
    key, owner = key[active], owner[active]
    order = np.argsort(key, kind="stable")
    keys, starts = np.unique(key[order], return_index=True)
    owner = owner[order]
    return _Table(keys, np.minimum.reduceat(owner, starts), np.maximum.reduceat(owner, starts))


def _collision(a: _Table, b: _Table) -> tuple[int, int, int] | None:
    """A key with two different owners, one from each table."""
    keys, i, j = np.intersect1d(a.keys, b.keys, assume_unique=True, return_indices=True)
    for one, other in ((a.least[i], b.greatest[j]), (a.greatest[i], b.least[j])):
        if (hits := np.flatnonzero(one != other)).size:
            return int(keys[hits[0]]), int(one[hits[0]]), int(other[hits[0]])
    return None


def _element(offset: int, shape: Sequence[int]) -> tuple[int, ...]:
    indices: list[int] = []
    for extent in reversed(shape[1:]):
        offset, index = divmod(offset, max(extent, 1))
        indices.append(index)
    return (offset, *reversed(indices)) if shape else ()
