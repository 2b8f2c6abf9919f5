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
    interval,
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
_MOST_CASES, _MOST_ROWS, _MOST_PARTS = 64, 200, 32


def is_possible(facts: Iterable[Index]) -> bool:
    """Whether some values of the sizes and variables may make every index zero or more."""
    cases = [tuple(dict.fromkeys(fact for fact in facts if not is_long(fact)))]
    for _ in range(_MOST_CASES):
        if not cases:
            return False
        case = cases.pop()
        if not _has_solution([*case, *_definitions(case)]):
            continue
        if (least := _next_minimum(case)) is None:
            return True
        for side, condition in _cases(least):
            cases.append((*(replaced(index, least, side) for index in case), condition))
    return bool(cases)


def follows(index: Index, facts: Facts) -> bool:
    """Whether `index >= 0` is proved wherever the facts hold."""
    return nonnegative(index) or index in facts or not is_possible((*facts, -1 - index))


def simplified(index: Index, facts: Facts) -> Index:
    """The index without the minima that the facts decide."""
    if is_long(index):
        return index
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


def _is_flag(least: Least) -> bool:
    """Whether it has two values, as where a negative index counts from the end."""
    low, high = interval(least)
    return high - low == 1 and least.left == high


def _cases(least: Least) -> list[tuple[Index, Index]]:
    """Each value, with what is zero or more if it has that one."""
    gap = least.right - least.left
    return [(least.left, gap), (least.left - 1 if _is_flag(least) else least.right, -gap - 1)]


def is_long(index: Index) -> bool:
    """Whether an index is too involved to reason about."""
    return sum(1 for _ in subexpressions(index)) > _MOST_PARTS


def _next_minimum(indices: Iterable[Index]) -> Least | None:
    """A flag, or else an innermost one. None in a divisor, since a case could be negative."""
    parts = [part for index in indices for part in subexpressions(index)]
    divisors = [part.right for part in parts if isinstance(part, Quotient | Remainder)]
    kept = {part for divisor in divisors for part in subexpressions(divisor)}
    minima = [part for part in reversed(parts) if isinstance(part, Least) and part not in kept]
    return next(filter(_is_flag, minima), minima[0]) if minima else None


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
