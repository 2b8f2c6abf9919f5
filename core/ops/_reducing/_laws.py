"""Try the laws that schedules rely on, on a user's reducer and a few sample values.

A reducer may be meant for some values only, as a maximum that starts from zero is. So a law counts
as broken only if it fails on every kind of sample. Only outputs are compared, since two states may
differ and mean the same.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from treadle._errors import IRError
from treadle.ir import Array, DType, Reducer
from treadle.ir._graphs._reducer import _empty, _lifted, _on_arrays

_SAMPLES = 32
# Far above rounding, which regrouping may change, and far below a mistake.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1
_FLOAT_RANGES = ((0.1, 0.9), (1, 9), (-9, -1), (-3, 3))
_INTEGER_RANGES = ((1, 9), (-9, 0), (0, 2))  # the flags come last

_NEUTRAL = "identity is not neutral: combining a state with it changes the result."
_ASSOCIATES = (
    "combine is not associative, so the result would depend on how the elements are grouped."
    " Keep more in the state, such as a sum and a count, and work out the result in 'finish'."
)
_COMMUTES = (
    "combine does not commute, and a reduction takes its elements in any order. Keep each"
    " element's position in the state, or use treadle.scan, which takes them in order."
)

_States = Sequence[Array]


def require_laws(reducer: Reducer, dtypes: Sequence[DType], *, reorders: bool) -> None:
    """Refuse a reducer whose results would depend on the schedule. A scan does not reorder."""
    with np.errstate(all="ignore"):
        *on_numbers, on_flags = (_broken_laws(reducer, sample) for sample in _samples(dtypes))
    for law in on_numbers[0]:
        # Zeros and ones are too few values to show an order: "the last nonzero" commutes on them.
        matters = reorders if law is _COMMUTES else law in on_flags
        if matters and all(law in laws for laws in on_numbers):
            raise IRError(f"{reducer}.{law}")


def _samples(dtypes: Sequence[DType]) -> Iterator[list[Array]]:
    """For each kind of sample, an array for each operand with three elements in a row."""
    generator, shape = np.random.default_rng(0), (_SAMPLES, 3)
    for low, high in _FLOAT_RANGES:
        yield [
            generator.uniform(low, high, shape).astype(dtype.numpy)
            if dtype.kind == "f"
            else _integers(generator, 1, 9, dtype)
            for dtype in dtypes
        ]
    for low, high in _INTEGER_RANGES:
        yield [_integers(generator, low, high, dtype) for dtype in dtypes]


def _integers(generator: np.random.Generator, low: int, high: int, dtype: DType) -> Array:
    numbers = generator.integers(low, high, (_SAMPLES, 3))
    return (numbers % 2 if dtype is DType.BOOL else numbers).astype(dtype.numpy)


def _broken_laws(reducer: Reducer, elements: list[Array]) -> list[str]:
    def combine(left: _States, right: _States) -> _States:
        return _on_arrays(reducer.combine, left, right)

    def differ(left: _States, right: _States) -> bool:
        outputs = (_on_arrays(reducer.finish, state) for state in (left, right))
        return not all(map(_agree, *outputs))

    lifted, empty = _lifted(reducer, elements), _empty(reducer, elements)
    a, b, c = ([part[:, k : k + 1] for part in lifted] for k in range(3))
    whole = combine(combine(a, b), c)
    padded = [combine(combine(empty, empty), a), combine(a, empty)]
    outcomes = {
        _ASSOCIATES: differ(whole, combine(a, combine(b, c))),
        _COMMUTES: differ(whole, combine(c, combine(b, a))),
        _NEUTRAL: any(differ(whole, combine(combine(same, b), c)) for same in padded),
    }
    return [law for law, is_broken in outcomes.items() if is_broken]


def _agree(left: Array, right: Array) -> bool:
    """A sample that gives NaN or an infinity is taken to be outside the reducer's domain."""
    dtype = DType.of(left.dtype)
    if dtype.kind != "f":
        return bool(np.array_equal(left, right))
    left, right = left.astype(np.float64), right.astype(np.float64)
    counted = np.isfinite(left)
    tolerance = _HALF_TOLERANCE if dtype.itemsize == 2 else _TOLERANCE
    scale = np.abs(left[counted]).max(initial=1)
    return bool((np.abs(left - right)[counted] <= tolerance * scale).all())
