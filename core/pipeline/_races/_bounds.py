"""Inequalities over indices, proved from the ranges of variables and from known facts.

Unknowns are eliminated one at a time, as in Fourier-Motzkin elimination. False always means
"not proved".
"""

import math
from collections.abc import Iterator

from treadle._forks import unlocked_property
from treadle.ir import (
    Index,
    Least,
    Mask,
    Quotient,
    Remainder,
    Size,
    Var,
    evaluate_index,
    interval,
    nonnegative,
    subexpressions,
    terms,
    variables,
)
from treadle.ir._indices._index import extreme
from treadle.pipeline._races._forms import Form, cached, linear_form, long_division

_MAX_STEPS = 200  # bounds a failing search; guards, stops and nested quotients need under 20


@cached
def symbols(index: Index) -> frozenset[Index]:
    """The variables and sizes in an index."""
    return frozenset(part for part in subexpressions(index) if isinstance(part, Var | Size))


def relevant_facts(facts: Mask, *indices: Index) -> Mask:
    """The facts that share a symbol with the indices. Unrolled copies then share their proofs."""
    used = frozenset().union(*map(symbols, indices))
    return tuple(fact for fact in facts if not used.isdisjoint(symbols(fact)))


@cached
def implies(facts: Mask, goal: Index) -> bool:
    """Whether `goal >= 0` wherever all the facts are zero or more."""
    low, high = interval(goal)
    if low >= 0 or high < 0:
        return low >= 0
    known = dict.fromkeys((*facts, *(f for index in (goal, *facts) for f in _inherent(index))))
    return _Elimination(tuple(known)).proves(linear_form(goal))


@cached
def _inherent(index: Index) -> Mask:
    """What the atoms of an index satisfy by their definition."""
    facts: list[Index] = []
    for part in subexpressions(index):
        if isinstance(part, Var):
            facts.append(part.extent - 1)
        elif isinstance(part, Least) and variables(part):
            facts += (part.left - part, part.right - part)
        elif isinstance(part, Quotient | Remainder) and variables(part):
            rest = part.left - part * part.right if isinstance(part, Quotient) else part
            facts += (part.right - 1, rest, part.right - 1 - rest)
    return tuple(fact for fact in dict.fromkeys(facts) if not isinstance(fact, int))


class _Elimination:
    def __init__(self, facts: Mask) -> None:
        self._facts = facts
        self._steps = 0

    @unlocked_property
    def _size_facts(self) -> Mask:
        bounds = (extreme(fact, True) for fact in self._facts)
        return tuple(dict.fromkeys(b for b in bounds if b is not None and not isinstance(b, int)))

    @unlocked_property
    def _seeds(self) -> list[int]:
        return [s for s in range(3) if all(_sample(fact, s) >= 0 for fact in self._size_facts)]

    def proves(self, goal: Form) -> bool:
        return self._search(goal, [linear_form(fact) for fact in self._facts if variables(fact)])

    def _search(self, goal: Form, facts: list[Form]) -> bool:
        self._steps += 1
        unknowns = [unknown for unknown in goal if unknown != 1]
        if not unknowns:
            return self._holds(goal.get(1, 0))
        if self._steps > _MAX_STEPS:
            return False
        # An unknown that no fact mentions goes last, since it may yet cancel.
        unknown = max(unknowns, key=lambda u: (any(u in f for f in facts), _depth(u)))
        sign = self._sign(goal[unknown])
        if not sign:
            return False
        for fact in facts:
            if unknown in fact and self._sign(fact[unknown]) == sign:
                reduced = self._cancel(goal, fact, goal[unknown] * sign, fact[unknown] * sign)
                rest = [other for other in facts if other is not fact]
                if reduced is not None and self._search(reduced, rest):
                    return True
        bound = extreme(unknown, sign < 0)
        if bound is None:
            return False
        return self._search(_add(goal, {unknown: -1, 1: bound}, goal[unknown]), facts)

    def _cancel(self, goal: Form, fact: Form, wanted: Index, given: Index) -> Form | None:
        """A form that implies the goal, and lacks the unknown with these two coefficients."""
        if isinstance(wanted, int) and isinstance(given, int):
            common = math.gcd(wanted, given)
            wanted, given = wanted // common, given // common
        elif (ratio := long_division(wanted, given))[1] == 0:
            wanted, given = ratio[0], 1
        elif (ratio := long_division(given, wanted))[1] == 0:
            wanted, given = 1, ratio[0]
        if not (self._holds(wanted) and self._holds(given)):
            return None
        # Over the integers, and for k >= 0, `k*goal + k - 1 >= 0` gives `goal >= 0`.
        scaled = goal if given == 1 else _add({1: given - 1}, goal, given)
        return _add(scaled, fact, -wanted)

    def _sign(self, value: Index) -> int:
        if isinstance(value, int):
            return 1 if value > 0 else -1
        low, high = interval(value)
        if low >= 0 or high <= 0:
            return 1 if low >= 0 else -1
        return 1 if self._holds(value) else -1 if self._holds(-value) else 0

    def _holds(self, value: Index) -> bool:
        if isinstance(value, int):
            return value >= 0
        if interval(value)[0] >= 0:
            return True
        # Most claims in a search are false, and a counterexample is far cheaper than no proof.
        if any(_sample(value, seed) < 0 for seed in self._seeds):
            return False
        return _never_negative(value) or any(
            _never_negative(value - fact) for fact in relevant_facts(self._size_facts, value)
        )


@cached
def _sample(value: Index, seed: int) -> int:
    """The value of a polynomial at one arbitrary choice of sizes for each seed."""
    sizes = (size for size in symbols(value) if isinstance(size, Size))
    given = {size: (67, 4099, 1000003)[(size._serial + seed) % 3] for size in sizes}
    return int(evaluate_index(value, given))


def _depth(unknown: Index) -> int:
    return 0 if isinstance(unknown, Var) else sum(1 for _ in subexpressions(unknown))


def _add(form: Form, other: Form, scale: Index) -> Form:
    result = dict(form)
    for unknown, coefficient in other.items():
        if coefficient != 0:
            step = coefficient * scale
            result[unknown] = result[unknown] + step if unknown in result else step
    return {unknown: coefficient for unknown, coefficient in result.items() if coefficient != 0}


@cached
def _never_negative(value: Index) -> bool:
    """`nonnegative` for sizes, which also knows that `n // 16 * 16` lies in (n - 16, n]."""
    return nonnegative(value) or any(map(_never_negative, _without_a_quotient(value)))


def _without_a_quotient(value: Index) -> Iterator[Index]:
    for atoms, number in terms(value):
        match atoms:
            case (Quotient(left, int(right)) as atom,):
                multiple = left if number < 0 else left - right + 1
                yield (value - atom * number) * right + multiple * number + right - 1
                return
