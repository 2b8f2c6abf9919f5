"""Vector forms of loads at indices from the data, which differ from lane to lane.

Each lane checks its own index and loads a scalar, and selects then join the scalars in a vector.
That is no faster than a loop of scalars, but it lets the arithmetic around the load use vectors.
"""

from collections.abc import Sequence

import attrs

from treadle.ir import (
    Access,
    Apply,
    Block,
    CheckIndex,
    Expr,
    Holds,
    Index,
    Load,
    Mask,
    Op,
    Permute,
    Statement,
    Var,
    apply,
    at_least,
    expressions,
    simplify_mask,
    substitute,
    variables,
)

_OPS_FOR_EACH = 2  # gather, at least. With fewer, taking vectors apart costs what they save.


def repays_vectors(statements: Sequence[Statement]) -> bool:
    """Whether a loop of these statements computes enough beside its gathers."""
    gathers = sum(isinstance(statement, CheckIndex) for statement in statements)
    ops = sum(isinstance(e, Apply) for statement in statements for e in expressions(statement))
    return ops >= _OPS_FOR_EACH * gathers


@attrs.define
class Gathers:
    """The indices from the data in one vector loop. Each has a variable for every lane."""

    lane: Var
    _copies: dict[Var, list[Var]] = attrs.Factory(dict)

    def reach(self, *indices: Index) -> bool:
        """Whether any of the indices uses one from the data."""
        return any(var in self._copies for index in indices for var in variables(index))

    def _lanes(self) -> list[dict[Var, Index]]:
        """For each lane, what the variables stand for."""
        count = self.lane.extent
        assert isinstance(count, int)
        return [
            {self.lane: k, **{var: copies[k] for var, copies in self._copies.items()}}
            for k in range(count)
        ]

    def check(self, check: CheckIndex, active: Mask) -> Block:
        """One check for each lane. Its value is a vector, or else its mask follows the lane."""
        checks = [
            attrs.evolve(
                check,
                var=Var(check.var.extent),
                value=Permute(check.value, (k,)) if check.value.lanes > 1 else check.value,
                mask=simplify_mask(check.mask + active, own),
            )
            for k, own in enumerate(self._lanes())
        ]
        self._copies[check.var] = [each.var for each in checks]
        return tuple(checks)

    def load(self, access: Access, active: Mask) -> Expr:
        scalars: list[Expr] = [
            Load(
                Access(
                    access.buffer,
                    tuple(substitute(index, own) for index in access.indices),
                    simplify_mask(access.mask + active, own),
                )
            )
            for own in self._lanes()
        ]
        vector = scalars[0]
        for k, scalar in enumerate(scalars[1:], start=1):
            vector = apply(Op.SELECT, Holds(at_least(self.lane, k), self.lane), scalar, vector)
        return vector
