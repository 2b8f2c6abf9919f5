"""The launch plan: which kernel runs on which memory, in which order."""

import enum

import attrs

from treadle.ir._failure import Failure
from treadle.ir._indices._index import Index, Size
from treadle.ir._types import TensorType


class Lifetime(enum.Enum):
    """Who fills a piece of memory, and how long it lives."""

    INPUT = "input"
    WEIGHT = "weight"
    CONSTANT = "constant"
    PREPARED = "prepared"  # computed from weights and constants, once
    SCRATCH = "scratch"  # part of the arena of one call
    OUTPUT = "output"


@attrs.frozen
class Slot:
    """A piece of device memory. Only a constant has `data`."""

    lifetime: Lifetime
    nbytes: Index
    data: bytes = b""


@attrs.frozen
class Launch:
    """One run of a kernel. `slots` are its parameters, and it writes those in `written`."""

    kernel: int
    slots: tuple[int, ...]
    written: tuple[int, ...]
    groups: Index
    sizes: tuple[Size, ...]


@attrs.frozen
class Plan:
    """`prepare` runs once per set of weights, and `run` on every call."""

    sizes: tuple[Size, ...]
    slots: tuple[Slot, ...]
    inputs: tuple[int, ...]
    outputs: tuple[tuple[int, TensorType], ...]
    prepare: tuple[Launch, ...]
    run: tuple[Launch, ...]
    failures: tuple[tuple[Failure, ...], ...] = attrs.field(default=(), kw_only=True)
    """For each kernel, what its `Assert` statements may raise."""
    bound: Index = attrs.field(default=0, kw_only=True)
    """Above every number in the kernels' index arithmetic. A call needs it to fit in 64 bits."""
