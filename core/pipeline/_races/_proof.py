"""Proofs that accesses which touch one element come from one thread, or from one group.

The proof takes a family of accesses at once, so unrolled copies cost linear time. It derives
*digits*: one expression for each access, such that any two accesses that touch the same element
have equal digits. The offsets are the first digit, and there are two ways to get more:

    split   n*(8*g + t) + j, with 0 <= j < n, gives 8*g + t and j; and then g and t
    join    g // 6 and g % 6 give g

A variable that is a digit by itself has the same value in both accesses. If the offsets lead
nowhere, a pair of accesses that stay inside every axis starts again with each index as a digit.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from treadle.ir import (
    Index,
    Mask,
    Remainder,
    Shape,
    Var,
    interval,
    product,
    substitute,
    terms,
    variables,
)
from treadle.ir._indices._index import extreme
from treadle.pipeline._races._bounds import implies, relevant_facts
from treadle.pipeline._races._forms import (
    cached,
    expand_quotients,
    linear_form,
    long_division,
    magnitude,
    recombine,
)


class Footprint(NamedTuple):
    """The offset that an access touches, for those values of its variables where `facts` hold."""

    offset: Index
    facts: Mask
    indices: tuple[Index, ...] = ()
    """What the offset is made from, if that is known."""


class _Value(NamedTuple):
    """An index in two parts. Unrolled copies mostly share the first, and the work done on it."""

    moving: Index
    fixed: Index


_Digit: TypeAlias = tuple[_Value, ...]

_MAX_DIGITS = 100  # bounds a failing search; four split axes need about 15


def one_owner(
    footprints: Sequence[Footprint], shape: Shape, owners: Sequence[Var], shared: frozenset[Var]
) -> bool:
    """Whether accesses that agree on `shared` and touch one element also agree on `owners`."""
    family = [f for f in dict.fromkeys(footprints) if all(interval(c)[1] >= 0 for c in f.facts)]
    if not family or shared.issuperset(owners):
        return True
    proof = _Proof(family, owners, shared)
    return any(not proof.wanted for _ in proof.digits(shape))


def apart_or_owned(
    a: Footprint, b: Footprint, shape: Shape, owners: Sequence[Var], shared: frozenset[Var]
) -> bool:
    """`one_owner` for two accesses, each against the other only. They may also never meet."""
    used = frozenset().union(*map(variables, (b.offset, *b.facts)))
    copies = {var: Var(var.extent) for var in sorted(used - shared, key=lambda var: var._serial)}
    facts = a.facts + tuple(substitute(fact, copies) for fact in b.facts)
    if any(implies(facts[:k] + facts[k + 1 :], -1 - fact) for k, fact in enumerate(facts)):
        return True
    proof = _Proof([a, b], owners, shared)
    for first, second in itertools.chain(proof.digits(shape), proof.digits_by_axis(shape)):
        gap = first.moving + first.fixed - substitute(second.moving, copies) - second.fixed
        if not proof.wanted or implies(facts, gap - 1) or implies(facts, -gap - 1):
            return True
    return False


def _stays_inside(footprint: Footprint, shape: Shape) -> bool:
    """Whether the offset decides the indices. The first may be anything."""
    return len(footprint.indices) == len(shape) and all(
        implies(footprint.facts, index) and implies(footprint.facts, extent - 1 - index)
        for index, extent in zip(footprint.indices[1:], shape[1:], strict=True)
    )


class _Proof:
    def __init__(
        self, family: Sequence[Footprint], owners: Sequence[Var], shared: frozenset[Var]
    ) -> None:
        self.family = family
        self.shared = shared
        self.wanted = set(owners) - shared
        self.seen: dict[_Digit, None] = {}

    def digits(self, shape: Shape) -> Iterator[_Digit]:
        """Derive digits, and strike the variables that they settle from `wanted`."""
        zeros = [frozenset().union(*map(_zeros, footprint.facts)) for footprint in self.family]
        common = frozenset.intersection(*zeros)
        offsets = tuple(_offset(footprint.offset, common) for footprint in self.family)
        strides = [product(shape[k:]) for k in reversed(range(1, len(shape)))]
        return self._derive([*self._pinned(), offsets], strides)

    def digits_by_axis(self, shape: Shape) -> Iterator[_Digit]:
        """Go on from the indices, each with a search of its own."""
        if all(_stays_inside(footprint, shape) for footprint in self.family):
            for indices in zip(*(footprint.indices for footprint in self.family), strict=True):
                self.seen = {}
                yield from self._derive([tuple(map(_separate, indices))], [])

    def _derive(self, known: list[_Digit], strides: list[Index]) -> Iterator[_Digit]:
        """`strides` are guesses at where the last of the known digits splits."""
        # Each source gives its best guess first, and more only when the others have run dry.
        sources = collections.deque([iter([known])])
        while sources and len(self.seen) < _MAX_DIGITS:
            source = sources.popleft()
            if (batch := next(source, None)) is None:
                continue
            sources.append(source)
            for digit in batch:
                if digit not in self.seen:
                    self.seen[digit] = None
                    self._settle(digit)
                    yield digit
                    splits = self._splits(digit, strides if digit is known[-1] else [])
                    sources.extendleft((self._joins(digit), splits))

    def _pinned(self) -> Iterator[_Digit]:
        """Unknowns that the guards of every access hold at one value."""
        for fact in self.family[0].facts:
            for unknown in linear_form(fact):
                if variables(unknown) & self.wanted:
                    value = _pin(self.family[0].facts, unknown, self.shared)
                    pins = (_pin(f.facts, unknown, self.shared) for f in self.family)
                    if value is not None and all(pin == value for pin in pins):
                        yield (_Value(unknown, 0),) * len(self.family)

    def _settle(self, digit: _Digit) -> None:
        var, fixed = next((value for value in digit if value.moving != 0), digit[0])
        if isinstance(var, Var) and var in self.wanted:
            for value, footprint in zip(digit, self.family, strict=True):
                pin = _pin(footprint.facts, var, self.shared) if value.moving == 0 else None
                if value != (var, fixed) and (pin is None or pin + fixed != value.fixed):
                    return
            self.wanted.remove(var)

    def _matters(self, digit: _Digit) -> bool:
        return any(not self.wanted.isdisjoint(variables(value.moving)) for value in digit)

    def _splits(self, digit: _Digit, hints: list[Index]) -> Iterator[list[_Digit]]:
        if not self._matters(digit):
            return
        if len({value.moving for value in digit}) == 1:
            common = _without(digit[0].moving, self.shared)
            if common != digit[0].moving:
                yield [tuple(_Value(common, value.fixed) for value in digit)]
        tried: set[Index] = {0, 1}
        for radix in _radices(digit, hints):
            if radix not in tried and self._matters(digit):
                tried.add(radix)
                parts = []
                for value, footprint in zip(digit, self.family, strict=True):
                    if (part := _split(value, radix, footprint.facts)) is None:
                        break
                    parts.append(part)
                else:
                    high, low = zip(*parts, strict=True)
                    if len(set(high)) > 1 or high[0].moving != 0:
                        yield [high, low]
        # Digits need not start at a multiple of their radix, nor count upwards.
        start = min((value.fixed for value in digit), key=magnitude)
        yield [tuple(_Value(value.moving, value.fixed - start) for value in digit)]
        if interval(digit[0].moving)[1] <= 0:
            yield [tuple(_Value(-value.moving, -value.fixed) for value in digit)]

    def _joins(self, digit: _Digit) -> Iterator[list[_Digit]]:
        if self._matters(digit):
            for other in reversed(list(self.seen)):
                for high, low in ((digit, other), (other, digit)):
                    if high is not low and (joined := _join(high, low)) is not None:
                        yield [joined]


def _separate(index: Index) -> _Value:
    fixed = linear_form(index).get(1, 0)
    return _Value(index - fixed if fixed != 0 else index, fixed)


@cached
def _offset(offset: Index, zeros: frozenset[Index]) -> _Value:
    moving, fixed = _separate(offset)
    moving, more = _separate(_without(expand_quotients(recombine(_without(moving, zeros))), zeros))
    return _Value(moving, fixed + more)


@cached
def _zeros(fact: Index) -> frozenset[Index]:
    """The atoms that a fact holds at zero, as `16*j + i < 4` holds j."""
    slack = interval(fact)[1]
    steep = (atoms[0] for atoms, number in terms(fact) if len(atoms) == 1 and slack < -number)
    return frozenset(a for a in steep if slack >= 0 and variables(a) and interval(a)[0] == 0)


@cached
def _without(index: Index, dropped: frozenset[Index]) -> Index:
    for unknown, coefficient in linear_form(index).items():
        if unknown in dropped:
            index -= unknown * coefficient
    return index


@cached
def _pin(facts: Mask, unknown: Index, shared: frozenset[Var]) -> Index | None:
    """The one value that the facts leave to an unknown, in terms of shared variables."""
    facts = relevant_facts(facts, unknown)
    limits = [fact + unknown for fact in facts if linear_form(fact).get(unknown) == -1]
    for value in (0, *(limit for limit in limits if variables(limit) <= shared)):
        if implies(facts, value - unknown) and implies(facts, unknown - value):
            return value
    return None


def _radices(digit: _Digit, hints: list[Index]) -> Iterator[Index]:
    """Guesses at where a digit splits. An unrolled axis shows only in the gaps between copies."""
    yield from hints
    forms = [linear_form(moving) for moving in dict.fromkeys(value.moving for value in digit)]
    steps = dict.fromkeys(_unsigned(step) for form in forms for step in form.values())
    for step in sorted(steps, key=magnitude, reverse=True):
        yield step
        yield long_division(step, math.gcd(*(number for _, number in terms(step))))[0]
    for unknown, step in forms[0].items():
        if isinstance(unknown, Var):
            yield _unsigned(step) * unknown.extent
    starts = sorted(dict.fromkeys(value.fixed for value in digit), key=magnitude)
    yield from (_unsigned(start - starts[0]) for start in starts)


def _unsigned(value: Index) -> Index:
    return -value if interval(value)[1] <= 0 else value


def _split(value: _Value, radix: Index, facts: Mask) -> tuple[_Value, _Value] | None:
    """(high, low) with `value == high*radix + low`, if `0 <= low < radix` is proved."""
    high, low = _split_terms(value.moving, radix)
    whole, fixed = long_division(value.fixed, radix)
    carry = _carry(low, fixed, radix, relevant_facts(facts, low, radix))
    if carry is None:
        return None
    if carry != 0:
        whole, fixed = whole + carry, fixed - carry * radix
    return _Value(high, whole), _Value(low, fixed)


@cached
def _split_terms(moving: Index, radix: Index) -> tuple[Index, Index]:
    high: Index = 0
    for unknown, coefficient in linear_form(moving).items():
        quotient, rest = long_division(coefficient, radix)
        if rest == 0:
            high += unknown * quotient
    return high, moving - high * radix


@cached
def _carry(moving: Index, fixed: Index, radix: Index, facts: Mask) -> Index | None:
    """The quotient of `moving + fixed` by the radix, if it is the same wherever the facts hold."""
    for carry in _carries(moving, fixed, radix):
        low = moving + (fixed - carry * radix)
        if implies(facts, radix - 1 - low) and implies(facts, low):
            return carry
    return None


@cached
def _carries(moving: Index, fixed: Index, radix: Index) -> tuple[Index, ...]:
    """Guesses from both ends of the range, since a guard may cut either off."""
    guesses: list[Index] = []
    for end in (extreme(moving, False), extreme(moving, True)):
        guess, rest = long_division(fixed if end is None else end + fixed, radix)
        guesses += (guess - 1, guess) if interval(rest)[0] < 0 else (guess,)
    return tuple(dict.fromkeys(guesses))


def _join(high: _Digit, low: _Digit) -> _Digit | None:
    """`high*radix + low`, if that puts a quotient and a remainder back together."""
    for upper, lower in zip(high, low, strict=True):
        if (radix := _joining_radix(upper.moving, lower.moving)) is not None:
            return tuple(_joined(a, b, radix) for a, b in zip(high, low, strict=True))
    return None


@cached
def _joining_radix(high: Index, low: Index) -> Index | None:
    for atom, step in linear_form(low).items():
        if isinstance(atom, Remainder) and step == 1 and not variables(atom.right):
            return None if atom in linear_form(recombine(high * atom.right + low)) else atom.right
    return None


@cached
def _joined(high: _Value, low: _Value, radix: Index) -> _Value:
    moving, fixed = _separate(recombine(high.moving * radix + low.moving))
    return _Value(moving, fixed + high.fixed * radix + low.fixed)
