"""`x[mask]`, whose length depends on the data. It can be changed, assigned back and summed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from treadle import UnsupportedError, ops
from treadle.ir import Constant, Map, Value, View
from treadle.plugins.numpy._introspection._frames import current_place, located_refusal
from treadle.plugins.numpy._nesting import leaves_of, map_leaves
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace, Tracer


@attrs.frozen(eq=False)
class Picked:
    """The elements where `mask` holds, with so many axes before and after those of the mask."""

    mask: Value
    before: int
    after: int

    def is_same(self, other: Picked) -> bool:
        """Whether they pick the same, as the two masks in `x[x < 0] = -x[x < 0]` do."""
        pending, seen = [(self.mask, other.mask)], set()
        while pending:
            a, b = pair = pending.pop()
            if a is not b and pair not in seen:
                is_simple = isinstance(a.node, Map | View | Constant)
                is_comparable = is_simple and type(a.node) is type(b.node)
                if not is_comparable or a.node.attributes != b.node.attributes:
                    return False
                seen.add(pair)
                pending += zip(a.node.inputs, b.node.inputs, strict=True)
        return (self.before, self.after) == (other.before, other.after)

    def within(self, position: int, rank: int) -> Picked:
        """The same elements of a result of this rank, where an index's axes begin at `position`."""
        before = position + self.before
        return Picked(self.mask, before, rank - before - len(self.mask.shape))

    def aligned_mask(self) -> Value:
        """The mask in a shape that broadcasts with all elements."""
        rank = len(self.mask.shape)
        return ops.expand_dims(self.mask, range(rank, rank + self.after))


class Selection(Tracer, NDArrayOperatorsMixin):
    """The tracer for `x[mask]`. It keeps all elements of `x`, so elementwise ops need no length."""

    __class__ = np.ndarray  # type: ignore[assignment]

    def __init__(self, whole: TracedArray, picked: Picked, place: str | None = None) -> None:
        self._trace, self._whole, self._picked = whole._trace, whole, picked
        self._place = place or current_place()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise located_refusal(
            f"{self._place}a boolean index gives a length that depends on the data, so it compiles"
            " only in an assignment such as x[mask] = y[mask] * 2, or before sum, mean, any or all."
            " Use np.where, as in np.where(mask, x, -np.inf).max()."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._whole.dtype if name == "dtype" else self._refuse()

    def _peek(self, why: str) -> Any:
        mask = self._trace._peek(self._picked.mask, why)
        return self._whole._peek(why)[(*[slice(None)] * self._picked.before, mask)]

    def _mask(self) -> Any:
        return TracedArray(self._trace, self._picked.aligned_mask())

    def _or_else(self, filler: Any) -> Any:
        """All elements, with `filler` in place of the unpicked. An index that is 0 cannot fail."""
        return np.where(self._mask(), self._whole, self.dtype.type(filler))

    def _filled(self, filler: Any, axis: Any, more: object) -> tuple[Any, Any, Any]:
        """All elements with `filler` for the unpicked, the mask, and the axes to reduce."""
        picked, rank = self._picked, len(self._picked.mask.shape)
        if more or axis not in (None, picked.before, -1 - picked.after):
            self._refuse()
        where = np.broadcast_to(self._mask(), self._whole.shape)
        axes = None if axis is None else tuple(range(picked.before, picked.before + rank))
        return self._or_else(filler), where, axes

    def astype(self, *args: Any, **kwargs: Any) -> Selection:
        whole = self._whole.astype(*args, **kwargs)
        return self if whole is self._whole else Selection(whole, self._picked, self._place)

    def _reduce(self, name: str, filler: int, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
        filled, _, axes = self._filled(filler, axis, args or kwargs)
        return getattr(filled, name)(axes)

    sum = functools.partialmethod(_reduce, "sum", 0)
    any = functools.partialmethod(_reduce, "any", 0)
    all = functools.partialmethod(_reduce, "all", 1)

    def mean(self, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
        filled, where, axes = self._filled(0, axis, args or kwargs)
        dtype = np.dtype(float) if self.dtype.kind in "biu" else self.dtype
        wide = np.promote_types(dtype, np.float32)
        return (filled.astype(wide).sum(axes) / where.sum(axes).astype(wide)).astype(dtype)

    _promotes_as = _as_value = _concrete = _is_known = __array__ = __array_function__ = _refuse
    __len__ = __iter__ = __getitem__ = __setitem__ = __bool__ = __int__ = __float__ = _refuse


def spread(operand: Any, picked: Picked) -> Any:
    """An operand that goes with picked elements, in a form that goes with all elements."""
    if isinstance(operand, Selection):
        return operand._whole if picked.is_same(operand._picked) else operand._refuse()
    if (rank := np.ndim(operand)) <= picked.after:
        return operand
    shape, axis = np.shape(operand), rank - 1 - picked.after
    if axis > picked.before or shape[axis] != 1:
        raise UnsupportedError(
            "with a boolean index, the other side must be a scalar or have the same index, as in"
            " x[mask] = y[mask]. Use np.where."
        )
    for _ in picked.mask.shape[1:]:  # its axis of length 1 stands for all those of the mask
        operand = np.expand_dims(operand, axis)
    return operand


def spread_safely(operand: Any, picked: Picked) -> Any:
    """As `spread`, with zeros for the unpicked elements, so that they fail no check of an index."""
    whole = spread(operand, picked)
    return operand._or_else(0) if isinstance(operand, Selection) else whole


def masked_operands(trace: Trace, ufunc: np.ufunc, operands: Sequence[Any], mask: Any) -> list[Any]:
    """Operands on which the ufunc cannot fail outside the mask. Only a power of integers could."""
    if ufunc is not np.power or mask is True:
        return list(operands)
    base, exponent = operands
    if np.dtype(trace.dtype(base)).kind not in "biu":
        return [base, exponent]
    if (kind := trace.dtype(exponent)) is int and not (type(exponent) is int and exponent >= 0):
        kind = np.result_type(trace.dtype(base), 0)
        exponent = TracedArray(trace, trace.value(exponent, kind))
    if isinstance(kind, type) or kind.kind != "i":
        return [base, exponent]
    return [base, np.where(mask, exponent, kind.type(0))]


def on_selections(converter: Callable[..., Any]) -> Callable[..., Any]:
    """The converter of an elementwise function, made to take picked elements too."""

    @functools.wraps(converter)
    def convert(trace: Trace, *args: Any, **kwargs: Any) -> Any:
        selections = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Selection)]
        if not selections:
            return converter(trace, *args, **kwargs)
        picked, place = selections[0]._picked, selections[0]._place
        args, kwargs = map_leaves(lambda leaf: spread_safely(leaf, picked), (args, kwargs))
        whole = converter(trace, *args, **kwargs)
        if isinstance(whole, Value):
            whole = TracedArray(trace, whole)
        return Selection(whole, picked, place)

    return convert


def apply_to_selections(ufunc: np.ufunc, method: str, args: Any, kwargs: Any) -> Any:
    (out, *more) = kwargs.pop("out", [None])
    first = next(arg for arg in (*args, out, *more) if isinstance(arg, Selection))
    if method != "__call__" or ufunc.signature or ufunc.nout > 1 or "where" in kwargs:
        first._refuse()
    if out is not None:
        if not isinstance(out, Selection):
            first._refuse()
        kwargs["out"] = spread(out, first._picked)
    operands = [spread(arg, first._picked) for arg in args]
    result = ufunc(*masked_operands(first._trace, ufunc, operands, first._mask()), **kwargs)
    return Selection(result, first._picked, first._place) if out is None else out
