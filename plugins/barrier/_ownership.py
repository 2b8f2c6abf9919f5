"""Work out which thread touches an element, by undoing the splits and merges in its offset."""

import functools
from collections.abc import Iterator

from treadle.ir import (
    Index,
    Mask,
    Remainder,
    Shape,
    Size,
    Var,
    nonnegative,
    product,
    split_multiple,
    terms,
    variables,
)

_ADDRESS = Size("address")


@functools.lru_cache(maxsize=4096)
def owner(
    offset: Index, shape: Shape, facts: Mask, threads: tuple[Var, ...], groups: tuple[Var, ...]
) -> tuple[Index, ...] | None:
    """The thread that reaches an address through this offset, as a function of that address.

    None if it may be several threads. For `x[256*i + t]` it is `address % 256`.
    """
    known: dict[Index, Index] = {var: var for var in groups}
    known.update({var: 0 for var in threads if any(nonnegative(-var - fact) for fact in facts)})
    known.setdefault(offset, _ADDRESS)
    pitches = [product(shape[axis:]) for axis in range(1, len(shape))]
    while not all(var in known for var in threads):
        learnt = [
            pair
            for item in list(known.items())
            for pair in _consequences(*item, known, facts, pitches)
        ]
        if all(index in known for index, _ in learnt):
            return None
        known = dict(reversed(learnt)) | known
    return tuple(known[var] % var.extent for var in threads)


def _magnitude(scale: Index) -> tuple[int, int]:
    return max(((len(atoms), coefficient) for atoms, coefficient in terms(scale)), default=(0, 0))


def _value(index: Index, known: dict[Index, Index]) -> Index | None:
    """The index in terms of the address, if all its parts are known."""
    if index in known or not variables(index):
        return known.get(index, index)
    parts = terms(index)
    if any(variables(atom) and atom not in known for atoms, _ in parts for atom in atoms):
        return None
    return sum(product([scale, *(known.get(a, a) for a in atoms)]) for atoms, scale in parts)


def _consequences(
    index: Index, value: Index, known: dict[Index, Index], facts: Mask, pitches: list[Index]
) -> Iterator[tuple[Index, Index]]:
    if isinstance(index, Remainder):
        quotient = _value(index.left // index.right, known)
        if quotient is not None:
            yield index.left, quotient * index.right + value
        return
    parts = [(product([scale, *atoms]), atoms, scale) for atoms, scale in terms(index)]
    strides = [
        product([c, *(a for a in atoms if not variables(a))])
        for p, atoms, c in parts
        if variables(p)
    ]
    # From the largest down, so that the unrolled copies of one store all take the same path.
    for scale in sorted(dict.fromkeys(strides + pitches), key=_magnitude, reverse=True):
        if scale == 1 or not nonnegative(scale):
            continue
        high, low = split_multiple(index, scale)
        if len(parts) == 1 and scale in strides:
            high, low = index // scale, 0
        if isinstance(scale, int):
            carry = dict(terms(low)).get((), 0) // scale
            high, low = high + carry, low - carry * scale
        if not nonnegative(low) or not any(nonnegative(scale - 1 - low - f) for f in (0, *facts)):
            continue
        if high == 0:
            value %= scale
            continue
        digits = (high, value // scale), (low, value % scale)
        yield from (digit for digit in digits if variables(digit[0]))
        return
    settled = [(part, found) for part, _, _ in parts if (found := _value(part, known)) is not None]
    if 0 < len(settled) < len(parts):
        yield index - sum(part for part, _ in settled), value - sum(found for _, found in settled)
