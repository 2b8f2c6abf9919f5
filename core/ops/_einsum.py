"""Einstein summation, as views, sums and matrix products."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from treadle._errors import InputError
from treadle.ir import DType, Index, Op, Value, expect_equal, product
from treadle.ops._elementwise import cast, elementwise
from treadle.ops._products import likely_extent, matmul
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._sizes import broadcast_step
from treadle.ops._views import broadcast_shapes, describe_shape, reshape, view

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_MOST_GROWTH = 2  # of an intermediate, over the operands and the result together
_NARROW = 8  # rows or columns, which make too little use of a copy of the other operand
_NO_DIAGONAL = "the axes of an einsum's operand that share a label differ in extent"


class _Term(NamedTuple):
    value: Value
    labels: list[str]
    """One for each axis. Those of an ellipsis are numbers, counted from its end."""


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """`numpy.einsum`, contracting in a greedy order, with no intermediate far beyond its arrays."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise InputError(f"{equation!r} takes {len(texts)} operands, not {len(operands)}")
    terms = [_Term(v, _labels(t, len(v.shape))) for t, v in zip(texts, operands, strict=True)]
    extents: dict[str, Index] = {}
    for value, labels in terms:
        for label, extent in zip(labels, value.shape, strict=True):
            if not expect_equal(extent, value.shape[labels.index(label)], _NO_DIAGONAL):
                raise InputError(f"{describe_shape(value.shape)} has no diagonal for {label!r}")
            (extents[label],) = broadcast_shapes((extents.get(label, 1),), (extent,))
    if not arrow:
        right = "..." + "".join(sorted(c for c in extents if c.isalpha() and left.count(c) == 1))
    spare = sum(label.isdigit() for label in extents)
    wanted = _labels(right, len(right.replace("...", "")) + (spare if "..." in right else 0))
    if len(set(wanted)) != len(wanted) or not extents.keys() >= set(wanted):
        raise InputError(f"the output of {equation!r} repeats a label or has one of its own")
    dtype = operands[0].dtype
    summed_alone = (sum(c in t.labels for t in terms) == 1 for c in extents if c not in wanted)
    if len(terms) > 2 or any(summed_alone):  # a step on the way must not round to 16 bits
        terms = [_Term(cast(value, value.dtype.accumulator), labels) for value, labels in terms]
    room = _MOST_GROWTH * sum(_size(c, extents) for c in (wanted, *(t.labels for t in terms)))
    while len(terms) > 1:
        first, second = _best_pair(terms, wanted, extents)
        needed = _needed_after((first, second), terms, wanted)
        if _size(needed & {*terms[first].labels, *terms[second].labels}, extents) > room:
            order = [label for label in extents if any(label in t.labels for t in terms)]
            terms = [_sum_of_terms(terms, order, set(wanted), extents)]
            break
        terms[first] = _contract(terms[first], terms[second], needed, extents)
        del terms[second]
    return cast(_arranged(_summed(terms[0], set(wanted), extents), wanted, extents), dtype)


def _needed_after(pair: tuple[int, int], terms: Sequence[_Term], wanted: list[str]) -> set[str]:
    others = (term for position, term in enumerate(terms) if position not in pair)
    return {*wanted, *(label for term in others for label in term.labels)}


def _size(labels: Iterable[str], extents: Mapping[str, Index]) -> int:
    return math.prod(likely_extent(extents[label]) for label in set(labels))


def _best_pair(
    terms: Sequence[_Term], wanted: list[str], extents: Mapping[str, Index]
) -> tuple[int, int]:
    """NumPy's greedy choice: the pair that frees the most memory, and then does the least work."""
    size = functools.partial(_size, extents=extents)

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        a, b = (set(terms[position].labels) for position in pair)
        growth = size((a | b) & _needed_after(pair, terms, wanted)) - size(a) - size(b)
        return a.isdisjoint(b), growth, size(a | b)  # an outer product comes last

    return min(itertools.combinations(range(len(terms)), 2), key=cost)


def _labels(text: str, rank: int) -> list[str]:
    if not (match := _TERM.fullmatch(text)):
        raise InputError(f"{text!r} is not a term of an einsum")
    head, dots, tail = match.groups()
    spare = rank - len(head) - len(tail)
    if spare < 0 or (spare and not dots):
        raise InputError(f"the term {text!r} does not fit an array of rank {rank}")
    return [*head, *map(str, reversed(range(spare))), *tail]


def _arranged(term: _Term, order: Sequence[str], extents: Mapping[str, Index]) -> Value:
    """The term with one axis for each label of `order`, broadcast as needed."""
    pairs = list(zip(term.labels, term.value.shape, strict=True))
    return view(
        term.value,
        [extents[label] for label in order],
        lambda out: [out[order.index(c)] * _step(n, extents[c]) for c, n in pairs],
    )


def _step(extent: Index, target: Index) -> Index:
    step = broadcast_step(extent, target)
    assert step is not None, "the target is what all the extents of its label broadcast to"
    return step


def _summed(term: _Term, needed: set[str], extents: Mapping[str, Index]) -> _Term:
    labels = list(dict.fromkeys(term.labels))
    value = _arranged(term, labels, extents)
    if axes := [axis for axis, label in enumerate(labels) if label not in needed]:
        value = reduce(Fold(Op.OR if value.dtype is DType.BOOL else Op.ADD), value, axes)
    return _Term(value, [label for label in labels if label in needed])


def _times(a: Value, b: Value) -> Value:
    return elementwise(Op.AND if a.dtype is DType.BOOL else Op.MUL, a, b)


def _sum_of_terms(
    factors: Sequence[_Term], order: list[str], needed: set[str], extents: Mapping[str, Index]
) -> _Term:
    """One reduction with an axis for each label of `order`, which stores nothing on the way."""
    dtype = factors[0].value.dtype
    wide = (cast(_arranged(term, order, extents), dtype.accumulator) for term in factors)
    terms = functools.reduce(_times, wide)
    total = _summed(_Term(terms, order), needed, extents)
    return _Term(cast(total.value, dtype), total.labels)


def _contract(a: _Term, b: _Term, needed: set[str], extents: Mapping[str, Index]) -> _Term:
    a, b = _summed(a, needed | {*b.labels}, extents), _summed(b, needed | {*a.labels}, extents)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows, columns = ([c for c in term.labels if c not in batch + inner] for term in (a, b))
    labels = batch + rows + columns
    if not inner:
        return _Term(_times(*(_arranged(t, labels, extents) for t in (a, b))), labels)
    # A narrow product takes the time of reading its larger operand. If the batch is the last axis
    # there, each product would take one element from every cache line, so they run side by side.
    large, small = sorted((a, b), key=lambda term: -_size(term.labels, extents))
    is_narrow = min(_size(rows, extents), _size(columns, extents)) <= _NARROW
    if batch and is_narrow and large.labels[-1] in batch:
        order = [label for label in small.labels if label not in large.labels] + large.labels
        return _sum_of_terms((a, b), order, needed, extents)

    def matrices(term: _Term, first: list[str], second: list[str]) -> Value:
        parts = [*([label] for label in batch), first, second]
        shape = [product(extents[label] for label in part) for part in parts]
        return reshape(_arranged(term, batch + first + second, extents), shape)

    result = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Term(reshape(result, [extents[label] for label in labels]), labels)
