"""The launch plan: which kernel runs on which memory, in which order."""

import enum
from collections.abc import Mapping

import attrs

from treadle.ir._failure import Failure
from treadle.ir._graphs._graph import Graph
from treadle.ir._graphs._host_call import HostCall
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
    HOST = "host"  # copied to or from a host call, on a device with memory of its own


@attrs.frozen
class Slot:
    """A piece of device memory. Only a constant has `data`."""

    lifetime: Lifetime
    nbytes: Index
    data: bytes = b""


@attrs.frozen
class Launch:
    """One run of a kernel or a host call. It uses `slots`, and writes those in `written`."""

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
    host_calls: Mapping[int, Graph] = attrs.field(factory=dict, kw_only=True, hash=False)
    """Each host call as a graph of one node, by a number that comes after those of the kernels."""

    def host_call(self, launch: Launch) -> HostCall | None:
        """The op that a launch runs on the host, or None if it runs a kernel.

        The launch's slots are the op's operands and then its results.
        """
        if launch.kernel not in self.host_calls:
            return None
        (node,) = self.host_calls[launch.kernel].nodes
        assert isinstance(node, HostCall)
        return node
