"""Einstein summation, as views, sums and matrix products."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle._errors import InputError
from treadle.ir import Index, Op, Value, expect_equal, product
from treadle.ops._composites import matmul
from treadle.ops._elementwise import cast, elementwise
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._sizes import broadcast_step
from treadle.ops._views import broadcast_shapes, describe_shape, reshape, view

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_NO_DIAGONAL = "the axes of an einsum's operand that share a label differ in extent"


class _Term(NamedTuple):
    value: Value
    labels: list[str]
    """One for each axis. Those of an ellipsis are numbers, counted from its end."""


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """`numpy.einsum`, contracting from left to right."""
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
    result = terms[0]
    for k in range(1, len(terms)):
        needed = {*wanted, *(label for later in terms[k + 1 :] for label in later.labels)}
        result = _contract(result, terms[k], needed, extents)
    return cast(_arranged(_summed(result, set(wanted), extents), wanted, extents), dtype)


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
        value = reduce(Fold(Op.ADD), value, axes)
    return _Term(value, [label for label in labels if label in needed])


def _contract(a: _Term, b: _Term, needed: set[str], extents: Mapping[str, Index]) -> _Term:
    a, b = _summed(a, needed | {*b.labels}, extents), _summed(b, needed | {*a.labels}, extents)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows, columns = ([c for c in term.labels if c not in batch + inner] for term in (a, b))
    labels = batch + rows + columns
    if not inner:
        return _Term(elementwise(Op.MUL, *(_arranged(t, labels, extents) for t in (a, b))), labels)

    def matrices(term: _Term, first: list[str], second: list[str]) -> Value:
        parts = [*([label] for label in batch), first, second]
        shape = [product(extents[label] for label in part) for part in parts]
        return reshape(_arranged(term, batch + first + second, extents), shape)

    result = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Term(reshape(result, [extents[label] for label in labels]), labels)
