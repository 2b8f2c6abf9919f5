"""Prove that indices send no two elements to one place, by recovering the axes from them.

In `8*i + j` with `j < 8`, a step of `i` is more than `j` can make up for. So the sum decides `i`,
and then `j`. A quotient and its remainder together decide their dividend.
"""

from collections.abc import Callable, Iterator, Sequence

from treadle.ir import Index, Quotient, Remainder, Var, product, subexpressions, terms, variables
from treadle.ir._indices._index import extreme, total


def is_injective(
    axes: Sequence[Var], indices: Sequence[Index], holds: Callable[[Index], bool]
) -> bool:
    """`holds` says whether an index on sizes is sure to be zero or more."""
    decided: dict[Index, None] = dict.fromkeys(indices)
    remainders = [p for index in indices for p in subexpressions(index) if isinstance(p, Remainder)]
    count = 0
    while count < len(decided):
        count = len(decided)
        for index in [*decided]:
            decided.update(dict.fromkeys(_leading(index, decided, holds)))
        for one in remainders:
            quotients = (one.left // one.right, Quotient(one.left, one.right))
            if one in decided and any(q in decided for q in quotients) and holds(one.right - 1):
                decided[one.left] = None
    return all(axis in decided or holds(1 - axis.extent) for axis in axes)


def _leading(
    index: Index, decided: dict[Index, None], holds: Callable[[Index], bool]
) -> Iterator[Index]:
    """The atoms of a sum whose steps are larger than the range of all its other open terms."""
    steps: dict[Index, Index] = {}
    for atoms, coefficient in terms(index):
        varying = [atom for atom in atoms if variables(atom)]
        if all(atom in decided or variables(atom) <= decided.keys() for atom in varying):
            continue
        if len(varying) > 1:
            return
        step = product([coefficient, *(atom for atom in atoms if not variables(atom))])
        steps[varying[0]] = steps.get(varying[0], 0) + step
    ranges: dict[Index, Index] = {}
    for atom, step in steps.items():
        low, high = extreme(atom, False), extreme(atom, True)
        if low is None or high is None or not (holds(step) or holds(-step)):
            return
        steps[atom] = step if holds(step) else -step
        ranges[atom] = steps[atom] * (high - low)
    for atom, step in steps.items():
        if holds(step - 1 - (total(ranges.values()) - ranges[atom])):
            yield atom
