"""Decide whether inequalities on indices can all hold, by Fourier-Motzkin elimination.

Each product of atoms counts as one unknown, and a minimum is split into its two cases. Whatever
is left out only adds solutions, so "impossible" is always right, and "possible" may be a guess.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from treadle.ir import (
    Index,
    Least,
    Quotient,
    Remainder,
    Sum,
    Var,
    count_divisions,
    minimum,
    nonnegative,
    product,
    subexpressions,
    terms,
)

Facts: TypeAlias = tuple[Index, ...]
"""Indices that are all zero or more."""
_Rows: TypeAlias = dict[tuple[int, ...], int]
"""Inequalities `coefficients . unknowns + constant >= 0`, as the constant by the coefficients."""

# These bound the time of one question at some tens of milliseconds.
_MOST_CASES, _MOST_ROWS, _MOST_DIVISIONS = 64, 200, 24


def is_possible(facts: Iterable[Index]) -> bool:
    """Whether some values of the sizes and variables may make every index zero or more."""
    cases = [tuple(fact for fact in facts if count_divisions((fact,)) <= _MOST_DIVISIONS)]
    for _ in range(_MOST_CASES):
        if not cases:
            return False
        case = cases.pop()
        if not _has_solution([*case, *_definitions(case)]):
            continue
        if (least := _innermost_minimum(case)) is None:
            return True
        gap = least.right - least.left
        for side, condition in ((least.left, gap), (least.right, -gap - 1)):
            cases.append((*(replaced(index, least, side) for index in case), condition))
    return bool(cases)


def follows(index: Index, facts: Facts) -> bool:
    """Whether `index >= 0` is proved wherever the facts hold."""
    return nonnegative(index) or index in facts or not is_possible((*facts, -1 - index))


def simplified(index: Index, facts: Facts) -> Index:
    """The index without the minima that the facts decide."""
    match index:
        case Sum(parts) if any(isinstance(part, Least) for part in subexpressions(index)):
            return sum(product(simplified(a, facts) for a in atoms) * c for atoms, c in parts)
        case Quotient(left, right):
            return simplified(left, facts) // simplified(right, facts)
        case Remainder(left, right):
            return simplified(left, facts) % simplified(right, facts)
        case Least(left, right):
            left, right = simplified(left, facts), simplified(right, facts)
            if follows(right - left, facts):
                return left
            return right if follows(left - right, facts) else minimum(left, right)
    return index


def replaced(index: Index, old: Least, new: Index) -> Index:
    """The index with another in place of a minimum."""
    if old not in subexpressions(index):
        return index
    match index:
        case Sum(parts):
            return sum(product(replaced(a, old, new) for a in atoms) * c for atoms, c in parts)
        case Quotient(left, right):
            return replaced(left, old, new) // replaced(right, old, new)
        case Remainder(left, right):
            return replaced(left, old, new) % replaced(right, old, new)
        case Least(left, right) if index != old:
            return minimum(replaced(left, old, new), replaced(right, old, new))
    return new


def _innermost_minimum(indices: Iterable[Index]) -> Least | None:
    """None in a divisor is taken, since one of its cases could be a negative number."""
    parts = [part for index in indices for part in subexpressions(index)]
    divisors = [part.right for part in parts if isinstance(part, Quotient | Remainder)]
    kept = {part for divisor in divisors for part in subexpressions(divisor)}
    return next((p for p in reversed(parts) if isinstance(p, Least) and p not in kept), None)


def _definitions(indices: Sequence[Index]) -> Iterator[Index]:
    """What holds of each atom and each product in the indices by its nature."""
    pending, seen = list(indices), set[Index]()
    while pending:
        for atoms, _ in terms(pending.pop()):
            unknowns = [*atoms, product(atoms)] if len(atoms) > 1 else atoms
            for unknown in unknowns:
                if unknown not in seen:
                    seen.add(unknown)
                    found = _definition(unknown)
                    pending += found
                    yield from found


def _definition(unknown: Index) -> list[Index]:
    match unknown:
        case Var(extent):
            return [unknown, extent - 1 - unknown]
        case Least(left, right):
            return [left - unknown, right - unknown]
        case Quotient(left, int(divisor)):
            rest = left - unknown * divisor
            return [rest, divisor - 1 - rest]
        case Remainder(left, int(divisor)):
            gap = left - Quotient(left, divisor) * divisor - unknown
            return [gap, -gap]
        case Remainder(_, divisor):
            return [unknown, divisor - unknown]  # not less, since a divisor of zero gives zero
    return [unknown] if nonnegative(unknown) else []


def _has_solution(indices: Sequence[Index]) -> bool:
    sums = [dict(terms(index)) for index in indices]
    unknowns = list(dict.fromkeys(atoms for parts in sums for atoms in parts if atoms))
    rows: _Rows = {}
    for parts in sums:
        if not _add(rows, [parts.get(atoms, 0) for atoms in unknowns], parts.get((), 0)):
            return False
    while 0 < len(rows) <= _MOST_ROWS:
        column = _cheapest_column(rows)
        lower = [(row, constant) for row, constant in rows.items() if row[column] > 0]
        upper = [(row, constant) for row, constant in rows.items() if row[column] < 0]
        rows = {row: constant for row, constant in rows.items() if not row[column]}
        for low, low_constant in lower:
            for high, high_constant in upper:
                a, b = -high[column], low[column]
                joined = [a * x + b * y for x, y in zip(low, high, strict=True)]
                if not _add(rows, joined, a * low_constant + b * high_constant):
                    return False
    return True


def _add(rows: _Rows, coefficients: list[int], constant: int) -> bool:
    """Add a row, rounded as integers allow: `2x - 1 >= 0` is `x - 1 >= 0`. False if it fails."""
    if not (common := math.gcd(*coefficients)):
        return constant >= 0
    row = tuple(coefficient // common for coefficient in coefficients)
    rows[row] = min(constant // common, rows.get(row, constant // common))
    return True


def _cheapest_column(rows: _Rows) -> int:
    """The unknown that makes the fewest new rows. One with small coefficients loses no rounding."""
    costs = [
        (max(map(abs, column)) > 1, sum(c > 0 for c in column) * sum(c < 0 for c in column), k)
        for k, column in enumerate(zip(*rows, strict=True))
        if any(column)
    ]
    return min(costs)[2]
