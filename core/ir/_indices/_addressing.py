"""Row-major addressing, masks, and the evaluation of indices."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle._errors import IRError
from treadle.ir._indices._index import (
    Binary,
    Index,
    Least,
    Quotient,
    Remainder,
    Sum,
    Symbolic,
    Var,
    from_terms,
    nonnegative,
    subexpressions,
    substitute,
    terms,
    variables,
)
from treadle.ir._indices._interception import interceptor
from treadle.ir._indices._memo import memoised

Shape: TypeAlias = tuple[Index, ...]
"""A tuple of extents."""
Mask: TypeAlias = tuple[Index, ...]
"""A tuple of indices. It holds where every one of them is zero or more."""

NEVER: Mask = (-1,)
"""The mask that holds nowhere."""
MAX_DIVISIONS = 64
"""Past this `count_divisions`, passes store a view: each further one could double its indices."""


def axes_of(shape: Sequence[Index]) -> tuple[Var, ...]:
    """One variable per axis. Equal shapes get equal variables, so equal views compare equal."""
    return _axes(*shape)


@memoised(1 << 12, typed=True)  # one object compares much faster than two
def _axes(*shape: Index) -> tuple[Var, ...]:
    return tuple(Var(extent, position) for position, extent in enumerate(shape))


@memoised(1 << 12)
def flatten(indices: tuple[Index, ...], shape: Shape) -> Index:
    """The row-major offset of an element.

    `x // n * n + x % n` comes out as `x`, and `x // n % m * n + x % n` as `x % (n * m)`.
    """
    offset: Index = 0
    for index, extent in zip(indices, shape, strict=True):
        offset = _recombine(offset * extent + index)
    return offset


def _recombine(index: Index) -> Index:
    for atoms, coefficient in terms(index):
        for position, atom in enumerate(atoms):
            if isinstance(atom, Remainder):
                scale = from_terms([(atoms[:position] + atoms[position + 1 :], coefficient)])
                spelled = atom.left - atom.left // atom.right * atom.right
                candidate = index + (spelled - atom) * scale
                if _divisions(candidate) < _divisions(index) - 1:  # the quotient went too
                    return _recombine(candidate)
                for other in (a for m, _ in terms(index) for a in m if isinstance(a, Remainder)):
                    if other.left == atom.left // atom.right:
                        joined = atom.left % (atom.right * other.right) - other * atom.right
                        candidate = index + (joined - atom) * scale
                        if _divisions(candidate) < _divisions(index) - 1:
                            return _recombine(candidate)
    return index


def _divisions(index: Index) -> int:
    return sum(isinstance(part, Quotient | Remainder) for part in subexpressions(index))


@memoised(1 << 12)
def count_divisions(indices: tuple[Index, ...]) -> int:
    """The divisions and remainders in the indices. A minimum simplifies slowly, so counts as 2."""
    parts = (part for index in indices for part in subexpressions(index))
    return sum(2 if isinstance(part, Least) else 1 for part in parts if isinstance(part, Binary))


def unflatten(offset: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The inverse of `flatten`, for an offset that is in range."""
    indices: list[Index] = []
    first = next((k for k, extent in enumerate(shape) if extent != 1), 0)
    for position in reversed(range(len(shape))):
        if shape[position] in (0, 1):
            indices.append(0)
        elif position == first:
            indices.append(offset)
        else:
            indices.append(offset % shape[position])
            offset //= shape[position]
    return tuple(reversed(indices))


def reindex(indices: Sequence[Index], shape: Shape, target: Shape) -> tuple[Index, ...]:
    """The element's indices in another shape of the same size.

    Axes that both shapes have at either end keep their indices. Going through the offset would
    lose them, for a product of extents such as `n - 1` is multiplied out and never divides again.
    """

    def common(a: Shape, b: Shape) -> int:
        return len([*itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))])

    if 0 in shape:  # the axes between need not hold as many elements
        return (0,) * len(target)
    tail = common(shape[::-1], target[::-1])
    end, stop = len(shape) - tail, len(target) - tail
    head = common(shape[:end], target[:stop])
    offset = flatten(tuple(indices[head:end]), shape[head:end])
    return (*indices[:head], *unflatten(offset, target[head:stop]), *indices[end:])


def stride(index: Index, var: Var) -> Index | None:
    """How far the index moves when the variable grows by one; None if that is not uniform."""
    steps = []
    for atoms, coefficient in terms(index):
        moving = [atom for atom in atoms if var in variables(atom)]
        if moving == [var]:
            steps.append((tuple(atom for atom in atoms if atom != var), coefficient))
        elif moving:
            return None
    return from_terms(steps)


def below(index: Index, limit: Index) -> Mask:
    """The mask for `index < limit`."""
    _check_indices("below", index, limit)
    mask, ask = simplify_mask([limit - 1 - index]), interceptor.get()
    return UsersMask(mask) if ask and ask("below", index, limit) else mask


def at_most(index: Index, limit: Index) -> Mask:
    """The mask for `index <= limit`. `+` joins two masks into one that needs both to hold."""
    _check_indices("at_most", index, limit)
    mask, ask = simplify_mask([limit - index]), interceptor.get()
    return UsersMask(mask) if ask and ask("below", index, limit) else mask


def at_least(index: Index, limit: Index) -> Mask:
    """The mask for `index >= limit`."""
    _check_indices("at_least", index, limit)
    mask, ask = simplify_mask([index - limit]), interceptor.get()
    return UsersMask(mask) if ask and ask("below", limit, index) else mask


def _check_indices(name: str, *operands: object) -> None:
    if not all(isinstance(operand, int | np.integer | Symbolic) for operand in operands):
        raise IRError(f"{name!r} compares indices. Compare values with '<'.")


class UsersMask(tuple[Index, ...]):
    """A mask in a user's hands. Python's `if` would ask only whether the tuple is empty."""

    __slots__ = ()

    def __bool__(self) -> bool:
        if ask := interceptor.get():
            ask("bool", self, 0)
        return len(self) > 0

    def __add__(self, other: Any) -> Any:
        return UsersMask((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return UsersMask((*other, *self)) if isinstance(other, tuple) else NotImplemented


def plain_mask(mask: Mask) -> Mask:
    """The mask as IR holds it."""
    return tuple(mask) if type(mask) is UsersMask else mask


def simplify_mask(conditions: Iterable[Index], values: Mapping[Var, Index] | None = None) -> Mask:
    """Substitute `values`, then drop what always holds. A mask that cannot hold is `NEVER`."""
    if values:
        conditions = (substitute(condition, values) for condition in conditions)
    kept = tuple(dict.fromkeys(c for c in conditions if not nonnegative(c)))
    return NEVER if any(nonnegative(-1 - condition) for condition in kept) else kept


def evaluate_index(index: Index, values: Mapping[Any, Any]) -> Any:
    """The value of an index, given integers or integer arrays for its variables and sizes."""
    match index:
        case int():
            return index
        case Sum(parts):
            return sum(c * math.prod(evaluate_index(a, values) for a in m) for m, c in parts)
        case Binary():
            left, right = evaluate_index(index.left, values), evaluate_index(index.right, values)
            if isinstance(index, Least):
                if isinstance(left, int) and isinstance(right, int):
                    return min(left, right)  # which may not fit in 64 bits
                least = np.minimum(left, right)
                return least if least.ndim else int(least)
            if isinstance(right, int) and right == 0:
                return left * 0
            return left // right if isinstance(index, Quotient) else left % right
    return values[index]


def evaluate_mask(mask: Mask, values: Mapping[Any, Any]) -> Any:
    """Where a mask holds, as a NumPy boolean or an array of them."""
    holds = (evaluate_index(condition, values) >= 0 for condition in mask)
    return functools.reduce(np.logical_and, holds, np.True_)


def format_index(index: Index, names: Mapping[Any, str] | None = None) -> str:
    """The index as text. Symbols that `names` lacks go by their label or serial."""
    match index:
        case int():
            return str(index)
        case Least(left, right):
            return f"min({format_index(left, names)}, {format_index(right, names)})"
        case Binary(left, right):
            a, b = _format_operand(left, names), _format_operand(right, names)
            return f"({a} {'//' if isinstance(index, Quotient) else '%'} {b})"
        case Sum(parts):
            text = ""
            for atoms, coefficient in parts:
                factors = [format_index(atom, names) for atom in atoms]
                if abs(coefficient) != 1 or not atoms:
                    factors.insert(0, str(abs(coefficient)))
                text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
            return text[3:] if text[1] == "+" else f"-{text[3:]}"
    if names and index in names:
        return names[index]
    return f"i{index._serial}" if isinstance(index, Var) else str(getattr(index, "label", index))


def _format_operand(index: Index, names: Mapping[Any, str] | None) -> str:
    text = format_index(index, names)
    return f"({text})" if isinstance(index, Sum) else text


def format_shape(shape: Sequence[Index], names: Mapping[Any, str] | None = None) -> str:
    """The shape as Python writes a tuple."""
    extents = ", ".join(format_index(extent, names) for extent in shape)
    return f"({extents},)" if len(shape) == 1 else f"({extents})"
