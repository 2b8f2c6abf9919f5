"""The primitive that writes to positions that come from the data."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir._failure import Failure, index_failure
from treadle.ir._graphs._graph import Value
from treadle.ir._graphs._primitives import Opaque, refuse_empty_axis, require_in_range
from treadle.ir._indices._index import Size
from treadle.ir._scalar import Op
from treadle.ir._types import Array, TensorType


@attrs.frozen
class Scatter(Opaque):
    """A copy of `base` in which `out[a, indices[a, j, b], b, c] = updates[a, j, b, c]`.

    `j` runs in order along `axis`, the only axis on which `updates` and `base` may differ, so the
    last update of an element wins. With an `op`, each one gives `op(element, update)` instead.
    `indices` lacks the trailing axes `c`. An index out of range fails the call.
    """

    name: ClassVar[str] = "scatter"
    _is_located: ClassVar[bool] = True

    base: Value
    indices: Value
    updates: Value
    axis: int
    op: Op | None = None
    place: str = attrs.field(default="", kw_only=True)
    """The start of its error's message. `located` fills it in."""

    @property
    def failure(self) -> Failure | None:
        """What a kernel's `CheckIndex` needs in order to name the place."""
        return index_failure(self.place, self.base.shape[self.axis])

    def infer(self) -> tuple[TensorType, ...]:
        base, indices, updates, axis = self.base, self.indices, self.updates, self.axis
        # Only a sum treats the two parts of a complex number separately.
        part = base.dtype.real if self.op in (Op.ADD, Op.SUB) else base.dtype
        if not (
            indices.dtype.kind in "iu"
            and 0 <= axis < min(len(indices.shape), len(base.shape))
            and updates.shape[: len(indices.shape)] == indices.shape
            and updates.shape == (*base.shape[:axis], indices.shape[axis], *base.shape[axis + 1 :])
            and updates.dtype is base.dtype
            and (self.op is None or self.op._result([part, part]) is part)
        ):
            raise IRError(
                f"cannot scatter {updates.type} into axis {axis} of {base.type} at {indices.type}"
            )
        refuse_empty_axis(base.shape[axis], indices.type.size)
        return (base.type,)

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        base, indices, updates = operands
        result = np.array(base)
        if not updates.size:
            return [result]
        require_in_range(indices, base.shape[self.axis], self.failure)
        target, indices, updates = (np.moveaxis(a, self.axis, 0) for a in (result, *operands[1:]))
        others = np.indices(indices.shape[1:], sparse=True)
        for places, update in zip(indices.astype(np.int64), updates, strict=True):
            at = (places, *others)
            if self.op is not None:
                update = self.op.evaluate([target[at], update], self.base.dtype)
            target[at] = update
        return [result]
