"""Decide whether a region's work suits one thread, while its kernel is being written."""

import attrs

from treadle.ir import (
    Index,
    Least,
    Quotient,
    Remainder,
    Shape,
    Size,
    format_shape,
    interval,
    product,
    sizes_in,
    terms,
)

UNBOUNDED = 2**56
"""The extent of an index with no known limit. A loop needs years to count that far."""

_VAST = 2**40  # no array in memory has as many elements
_CPU_ELEMENTS = 32768  # four groups of an elementwise kernel; with fewer, threads gain little
_PRODUCT_ELEMENTS = 4096  # multiplications. With more, register tiles repay a launch.
_ROWS = 16  # of unknown length
_GPU_ELEMENTS = 256  # one thread of a GPU needs about as long for these as the host for a launch
# A GPU cannot be interrupted, so its kernel gets about a second, or time in proportion to its data.
_GPU_STEPS, _GPU_STEPS_PER_ELEMENT = 2**22, 2**12


class RefusalError(Exception):
    """The region is left to the plan. The message says why."""


def is_loose(bound: Index) -> bool:
    """Whether a bound is so great that an offset which is built on it could overflow."""
    return any(abs(c) >= _VAST for _, c in terms(bound)) or _VAST <= interval(bound)[1] < 2**64


def _degree(index: Index) -> int:
    """The most sizes that one term multiplies."""
    if isinstance(index, Size):
        return 1
    if isinstance(index, Least | Quotient | Remainder):
        return max(_degree(index.left), _degree(index.right))
    return max((sum(map(_degree, atoms)) for atoms, _ in terms(index)), default=0)


def _is_linear(index: Index, slope: int) -> bool:
    return _degree(index) == 1 and all(c <= slope for atoms, c in terms(index) if atoms)


@attrs.frozen
class Limits:
    on_gpu: bool
    repeats: bool
    """Whether the region is a loop, which saves a launch in each trip."""

    def check_op(self, name: str, shape: Shape, most: Index, *, is_product: bool = False) -> None:
        """`most` bounds the number of elements. A row of unknown length is taken to be short."""
        limit = _GPU_ELEMENTS if self.on_gpu else _PRODUCT_ELEMENTS if is_product else _CPU_ELEMENTS
        if isinstance(most, int) and most <= limit:
            return
        if self.repeats and not self.on_gpu and _is_linear(product(shape), _ROWS):
            return
        worth = "a kernel of its own" if is_product else "threads"
        raise RefusalError(f"its {name} over {format_shape(shape)} may be worth {worth}")

    def check_total(self, steps: Index, extents: frozenset[Size]) -> None:
        """`steps` bounds the work of the whole kernel, and `extents` are the sizes of its data."""
        if not self.on_gpu:
            return
        is_short = dict(terms(steps)).get((), 0) <= _GPU_STEPS and (
            isinstance(steps, int)
            or (_is_linear(steps, _GPU_STEPS_PER_ELEMENT) and sizes_in(steps) <= extents)
        )
        if not is_short:
            raise RefusalError("it may run for long, and a GPU's kernel cannot be interrupted")
