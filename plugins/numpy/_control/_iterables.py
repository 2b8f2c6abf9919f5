"""What a `for` can count through: ranges, arrays, and `enumerate` or `zip` of them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from treadle import ops
from treadle.ir import (
    Index,
    Op,
    ceil_div,
    expect_equal,
    minimum,
    product,
    specialise,
)
from treadle.plugins.numpy._tracer._array import TracedArray, lift
from treadle.plugins.numpy._tracer._base import Trace, Tracer
from treadle.plugins.numpy._tracer._sizes import as_index, from_index, not_below_zero


@attrs.frozen
class Counted:
    length: Index | None
    """It may be negative, which counts as 0. None stands for no end."""
    item: Callable[[Index], Any]
    sources: tuple[Any, ...] = ()
    """What the items are read from."""

    def __iter__(self) -> Iterator[Any]:
        numbers = itertools.count() if self.length is None else range(specialise(self.length))
        return map(self.item, numbers)


@attrs.frozen
class _Again:
    """An iterator over lists or tuples. To take more of its items than Python would is harmless."""

    items: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.items


def counted(trace: Trace, iterable: Any) -> Counted | None:
    kind = type(iterable)
    if kind is Counted:
        return iterable  # type: ignore[no-any-return]
    if kind is range:
        return _range(trace, iterable.start, iterable.stop, iterable.step)
    if hasattr(kind, "_length"):
        return _rows(trace, iterable, as_index(iterable._length()))
    array = lift(trace, iterable)
    if type(array) is TracedArray and array.ndim:
        return _rows(trace, array, as_index(array.shape[0]))
    return None


def _rows(trace: Trace, array: Any, length: Index) -> Counted:
    return Counted(length, lambda k: array[from_index(trace, k)], (array,))


def _example(bound: Any) -> Any:
    if not isinstance(bound, Tracer):
        return bound
    return 1.0 if isinstance(bound, float) else 1


def _range(trace: Trace, *bounds: Any) -> Counted:
    range(*map(_example, bounds))  # Python's own errors
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    first, last = as_index(start), as_index(stop)
    if isinstance(step, Tracer) and not step._is_known():
        return _range_by(trace, first, last, step)
    if not (spacing := operator.index(step)):
        raise ValueError("range() arg 3 must not be zero")
    length = ceil_div((last - first) * (1 if spacing > 0 else -1), abs(spacing))
    if any(isinstance(n, int) and abs(n) > 2**40 for n in (first, spacing)):
        return Counted(length, lambda k: from_index(trace, first) + spacing * from_index(trace, k))
    return Counted(length, lambda k: from_index(trace, first + spacing * k))


def _range_by(trace: Trace, first: Index, last: Index, step: Any) -> Counted:
    """With a step that only the program knows. It divides by that, and so fails on zero."""
    if isinstance(step, TracedArray) and step.dtype.kind not in "iu":
        operator.index(step._example())
    step = trace._to_python(step, int) if isinstance(step, TracedArray) else step
    start = from_index(trace, first)
    count = trace.value(-((start - from_index(trace, last)) // step), np.int64)
    length = ops.run_time_size(ops.elementwise(Op.MAX, count, 0))
    return Counted(length, lambda k: start + from_index(trace, k) * step)


def _count(trace: Trace, start: Any = 0, step: Any = 1) -> Counted | None:
    if type(start) is not int or type(step) is not int:
        return None
    return Counted(None, lambda k: start + step * from_index(trace, k))


def _enumerate(trace: Trace, iterable: Any, start: Any = 0) -> Counted | None:
    if (inner := counted(trace, iterable)) is None:
        return None
    first = as_index(start)
    return attrs.evolve(inner, item=lambda k: (from_index(trace, first + k), inner.item(k)))


def _all_counted(trace: Trace, iterables: tuple[Any, ...]) -> list[Counted]:
    found = [each for iterable in iterables if (each := counted(trace, iterable))]
    return found if len(found) == len(iterables) else []


def _zip(trace: Trace, *iterables: Any, strict: bool = False) -> Counted | None:
    parts = _all_counted(trace, iterables)
    if not (lengths := [part.length for part in parts if part.length is not None]):
        return None
    if strict:
        first, *others = map(not_below_zero, lengths)
        uneven = "zip() has arguments of different lengths"
        if len(lengths) < len(parts) or not all(expect_equal(first, n, uneven) for n in others):
            return None
    sources = tuple(source for part in parts for source in part.sources)
    shortest = functools.reduce(minimum, lengths)
    return Counted(shortest, lambda k: tuple(part.item(k) for part in parts), sources)


def _reversed(trace: Trace, iterable: Any) -> Counted | None:
    if (inner := counted(trace, iterable)) is None or (length := inner.length) is None:
        return None
    return attrs.evolve(inner, item=lambda k: inner.item(length - 1 - k))


def _product(trace: Trace, *iterables: Any, repeat: int = 1) -> Counted | None:
    copies = (x.copy() if type(x) is TracedArray and x.ndim == 1 else x for x in iterables)
    parts = _all_counted(trace, tuple(copies)) * repeat  # Python takes all items at once
    lengths = [not_below_zero(part.length) for part in parts if part.length is not None]
    if not parts or len(lengths) < len(parts):
        return None

    def item(k: Index) -> tuple[Any, ...]:
        places = (k // product(lengths[axis + 1 :]) % n for axis, n in enumerate(lengths))
        return tuple(part.item(place) for part, place in zip(parts, places, strict=True))

    return Counted(product(lengths), item, tuple(s for part in parts for s in part.sources))


def _ndindex(trace: Trace, *shape: Any) -> Counted | None:
    extents = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
    return _product(trace, *(_range(trace, extent) for extent in extents))


def _ndenumerate(trace: Trace, array: Any) -> Counted | None:
    if type(array) is not TracedArray or not (places := _ndindex(trace, array.shape)):
        return None
    return Counted(places.length, lambda k: (at := places.item(k), array[at]), (array,))


_MAKERS: tuple[tuple[Any, Callable[..., Counted | None]], ...] = (
    (range, _range),
    (enumerate, _enumerate),
    (zip, _zip),
    (reversed, _reversed),
    (itertools.count, _count),
    (itertools.product, _product),
    (np.ndindex, _ndindex),
    (np.ndenumerate, _ndenumerate),
)


def call_iterator(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call in the head of a `for`."""
    make = next((make for real, make in _MAKERS if function is real), None)
    if make and (found := make(trace, *args, **kwargs)):
        return found
    if function is reversed and args and type(args[0]) is _Again:
        args = (args[0].items,)
    result = function(*args, **kwargs)
    is_harmless = all(type(arg) in (list, tuple, range, int, Counted, _Again) for arg in args)
    return _Again(result) if make and function is not itertools.count and is_harmless else result
