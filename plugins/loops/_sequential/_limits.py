"""Decide whether a region's work suits one thread, while its kernel is being written.

Work is counted in steps. A step is a scalar op, or an op on one element of an array: about a third
of a nanosecond on a CPU.
"""

import attrs

from treadle.ir import (
    Fused,
    Index,
    Least,
    Loop,
    Quotient,
    Remainder,
    Size,
    interval,
    nested_nodes,
    sizes_in,
    terms,
)
from treadle.plugins.loops._dependence._carried import Carried, Role, classify

UNBOUNDED = 2**56
"""The extent of an index with no known limit. A loop needs years to count that far."""
THREADED_STEPS = 32768
"""Four groups of an elementwise kernel. With fewer steps, a CPU's threads gain little."""
GPU_STEPS = 256
"""One thread of a GPU needs about as long for these as the host for a launch."""
GRID_STEPS = 1024
"""Elements of an array with several axes. With more, a plan runs a stencil sooner, since it swaps
buffers, and short kernels compile sooner than one long one."""
PRODUCT_STEPS = 16384
"""Multiplications in a product of two matrices. With more, register tiles repay a launch."""
APART = (Role.DISJOINT, Role.UNCHANGED, Role.TOKEN)
"""The roles of carried values that leave nothing to join after independent trips."""

_COPIED_PER_LAUNCH = 128  # elements that take about as long to copy as a plan takes for a step
_VAST = 2**40  # no array in memory has as many elements
# A GPU cannot be interrupted, so a thread gets about a second, or time in proportion to its data.
_MOST_GPU_STEPS, _MOST_GPU_STEPS_PER_ELEMENT = 2**22, 2**12


class RefusalError(Exception):
    """The region is left to the plan. The message says why."""


def is_loose(bound: Index) -> bool:
    """Whether a bound is so great that an offset which is built on it could overflow."""
    return any(abs(c) >= _VAST for _, c in terms(bound)) or _VAST <= interval(bound)[1] < 2**64


def without_vast_limits(bound: Index) -> Index:
    """A bound that is no lower, with `n` in place of each `min(n, UNBOUNDED)`."""
    for atoms, coefficient in terms(bound):
        match atoms:
            case (Least(int(limit), other) as least,) if limit >= _VAST and coefficient > 0:
                bound += (other - least) * coefficient
    return bound


def _degree(index: Index) -> int:
    """The most sizes that one term multiplies."""
    if isinstance(index, Size):
        return 1
    if isinstance(index, Least | Quotient | Remainder):
        return max(_degree(index.left), _degree(index.right))
    return max((sum(map(_degree, atoms)) for atoms, _ in terms(index)), default=0)


def _is_linear(index: Index, slope: int) -> bool:
    return _degree(index) == 1 and all(c <= slope for atoms, c in terms(index) if atoms)


@attrs.define
class Limits:
    on_gpu: bool
    region: Loop | None
    """The whole region, if it is a loop. One kernel then saves a launch in each trip."""
    too_heavy: str | None = None
    """Why the region is refused, unless its own trips go to threads."""
    _roles: dict[Loop, tuple[Carried, ...]] = attrs.Factory(dict)

    def roles(self, loop: Loop) -> tuple[Carried, ...]:
        if loop not in self._roles:
            self._roles[loop] = classify(loop)
        return self._roles[loop]

    def is_independent(self, loop: Loop) -> bool:
        """Whether threads can share its trips. They can join scalars, but not arrays."""
        if loop.tested:
            return False
        return all(
            carried.role in APART or (carried.role is not Role.DEPENDENT and type_.size == 1)
            for carried, type_ in zip(self.roles(loop), loop.types, strict=True)
        )

    @property
    def threaded_steps(self) -> int:
        """The most work that one thread should do if several could share it."""
        return GPU_STEPS if self.on_gpu else THREADED_STEPS

    def needs_threads(self, reason: str) -> None:
        if self.region is None or not self.is_independent(self.region):
            raise RefusalError(reason)
        self.too_heavy = self.too_heavy or reason

    def check_copies(self, elements: int, loop: Loop) -> None:
        """A kernel copies `elements` in each trip where a plan would only exchange two buffers."""
        launches = sum(isinstance(node, Fused | Loop) for node in nested_nodes(loop.body))
        if not self.on_gpu and elements > _COPIED_PER_LAUNCH * (launches + 2):
            self.needs_threads("its trips would copy arrays that a plan exchanges")

    def check_total(self, steps: Index, extents: frozenset[Size]) -> None:
        """`steps` bounds the work of one thread, and `extents` are the sizes of the data."""
        if not self.on_gpu:
            return
        is_short = dict(terms(steps)).get((), 0) <= _MOST_GPU_STEPS and (
            isinstance(steps, int)
            or (_is_linear(steps, _MOST_GPU_STEPS_PER_ELEMENT) and sizes_in(steps) <= extents)
        )
        if not is_short:
            raise RefusalError("it may run for long, and a GPU's kernel cannot be interrupted")
