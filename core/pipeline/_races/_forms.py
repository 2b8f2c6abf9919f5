"""Indices as linear forms, and the respellings of quotients that race proofs need.

The unknowns of a form are the products of atoms that hold a variable, and its coefficients are
polynomials over sizes.
"""

import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from treadle.ir import (
    Index,
    Quotient,
    Remainder,
    product,
    subexpressions,
    terms,
    variables,
)
from treadle.ir._indices._memo import memoised

Form: TypeAlias = Mapping[Index, Index]
"""The coefficient of each unknown. The constant is the coefficient of 1."""

cached = memoised(1 << 12)


_MAX_TERMS = 64  # in a quotient; the identity holds wherever the division stops


@cached
def linear_form(index: Index) -> Form:
    """The index as coefficients of unknowns."""
    form: dict[Index, Index] = {}
    for atoms, number in terms(index):
        unknown = _product([atom for atom in atoms if variables(atom)], 1)
        coefficient = _product([atom for atom in atoms if not variables(atom)], number)
        form[unknown] = form[unknown] + coefficient if unknown in form else coefficient
    return form


def _product(atoms: list[Index], number: int) -> Index:
    return atoms[0] if len(atoms) == 1 and number == 1 else product([number, *atoms])


@cached
def long_division(value: Index, divisor: Index) -> tuple[Index, Index]:
    """(q, r) with `value == q * divisor + r`, for polynomials over sizes."""
    if isinstance(value, int):
        return divmod(value, divisor) if isinstance(divisor, int) else (0, value)
    lead, scale = max(terms(divisor), key=lambda term: len(term[0]))
    quotient: Index = 0
    rest: Index = value
    for _ in range(_MAX_TERMS):
        for atoms, number in sorted(terms(rest), key=lambda term: -len(term[0])):
            if number // scale and all(atoms.count(atom) >= lead.count(atom) for atom in lead):
                others = list(atoms)
                for atom in lead:
                    others.remove(atom)
                step = product([number // scale, *others])
                quotient, rest = quotient + step, rest - step * divisor
                break
        else:
            break
    return quotient, rest


def magnitude(value: Index) -> tuple[int, int]:
    """A sort key under which a polynomial comes after its factors."""
    return max(((len(atoms), abs(number)) for atoms, number in terms(value)), default=(0, 0))


@cached
def recombine(index: Index) -> Index:
    """The index with each `x // n * n + x % n` as `x`, however the quotient is spelled."""
    simpler = (other for other in _merges(index) if _divisions(other) < _divisions(index))
    return next(map(recombine, simpler), index)


def _merges(index: Index) -> Iterator[Index]:
    form = linear_form(index)
    for atom, scale in form.items():
        if not isinstance(atom, Remainder):
            continue
        quotient = _canonical(atom.left // atom.right)
        if not _divisions(quotient):
            yield index + (atom.left - quotient * atom.right - atom) * scale
        for partner, step in form.items():
            if isinstance(partner, Quotient | Remainder) and step == scale * atom.right:
                upper = partner.left if isinstance(partner, Remainder) else partner
                gap = _canonical(upper) - quotient
                if _divisions(gap) < _divisions(upper):
                    whole = atom.left + gap * atom.right
                    if isinstance(partner, Remainder):
                        whole %= atom.right * partner.right
                    yield index + (whole - partner * atom.right - atom) * scale


@cached
def expand_quotients(index: Index) -> Index:
    """The index with `x` as `x // n * n + x % n` wherever it also holds that quotient."""
    quotients = [atom for atom in linear_form(index) if isinstance(atom, Quotient)]
    quotients.sort(key=lambda atom: (-_divisions(atom), magnitude(atom.right)))
    for position, atom in enumerate(quotients):
        spellings: list[tuple[Index, Index]] = [(atom.left, atom.right)]
        for finer in quotients[:position]:
            ratio, rest = long_division(atom.right, finer.right)
            if rest == 0 and finer.left == atom.left:
                spellings.append((finer, ratio))
        for whole, radix in spellings:
            for unknown, step in linear_form(whole).items():
                scale, rest = long_division(linear_form(index).get(unknown, 0), step)
                if unknown != 1 and scale != 0 and rest == 0:
                    index += (atom * radix + whole % radix - whole) * scale
                    break
    return index


def _divisions(index: Index) -> int:
    parts = (part for unknown in linear_form(index) for part in subexpressions(unknown))
    return sum(isinstance(part, Quotient | Remainder) and bool(variables(part)) for part in parts)


@cached
def _canonical(index: Index) -> Index:
    """The index with its quotients in lowest terms: `(6*i + 3) // 4` is `i + (i + 1) // 2`."""
    for atom, scale in linear_form(index).items():
        if isinstance(atom, Quotient) and not variables(atom.right):
            whole: Index = 0
            for unknown, coefficient in linear_form(atom.left).items():
                whole += unknown * long_division(coefficient, atom.right)[0]
            rest = atom.left - whole * atom.right
            numbers = [number for atoms, number in terms(rest) if atoms]
            content = math.gcd(*(number for _, number in terms(atom.right)))
            common = math.gcd(content, *numbers)
            lowest = rest // common // (content // common) // (atom.right // content)
            index += (whole + lowest - atom) * scale
    return index
