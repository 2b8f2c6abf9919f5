"""A program whose kernels are on a device, and the steps of launching them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle._errors import InputError
from treadle.ir import Array, HostCall, Launch
from treadle.ir._failure import reported_error
from treadle.runtime._compiling._program import Program
from treadle.runtime._device import Device
from treadle.runtime._memory._pages import insist

Launcher: TypeAlias = Callable[[Sequence[Any]], None]


@attrs.frozen
class HostStep:
    """What stands as the `function` of a `Call` that runs on the host."""

    node: HostCall
    compute_into: Callable[[Sequence[Array], Sequence[Array]], None]


@attrs.frozen
class Loaded:
    """In a list of memory by slot, the error word comes after the plan's slots."""

    program: Program
    functions: Sequence[Any]
    device: Device
    threads: int
    wrap_host_call: Callable[[Any], Any] | None = None
    """Takes a host call's `compute_into`, and gives what to run in its place, as a timer does."""
    checks_indices: bool = attrs.field(init=False)

    @checks_indices.default
    def _has_checks(self) -> bool:
        return any(code.checks_indices for code in self.program.kernels)

    def parts(self, launch: Launch) -> tuple[Any, tuple[int, ...], int]:
        """The function, slots and threads of a call, which no size changes."""
        plan, wrap = self.program.plan, self.wrap_host_call
        if node := plan.host_call(launch):
            compute = functools.partial(node.compute_on_threads, threads=self.threads)
            return HostStep(node, wrap(compute) if wrap else compute), launch.slots, 1
        code = self.program.kernels[launch.kernel]
        slots = (*launch.slots, len(plan.slots)) if code.checks_indices else launch.slots
        return self.functions[launch.kernel], slots, code.threads

    def allocate(self, nbytes: int) -> Any:
        return insist(lambda: self.device.allocate(nbytes), nbytes, self.device.name)

    def mirror(self, array: Array, filled: bool) -> Any:
        try:
            return self.device.mirror(array, filled=filled)
        except MemoryError:
            again = functools.partial(self.device.mirror, array, filled=filled)
        return insist(again, array.nbytes, self.device.name)

    def upload(self, array: Array) -> Any:
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned and array.dtype.isnative):
            copy = functools.partial(np.array, array, array.dtype.newbyteorder("="), order="C")
            array = insist(copy, array.nbytes, "the host")
        return self.mirror(array, True)

    def complete(
        self, launch: Launcher, memory: Sequence[Any], results: Sequence[tuple[Any, Array]]
    ) -> None:
        """Launch, wait, and bring the results to the host."""
        try:
            launch(memory)
            self.device.finish(results)
        except KeyboardInterrupt:
            self.device.finish([])  # kernels must not outlive their memory
            raise

    def run(self, launch: Launcher, memory: list[Any], results: list[tuple[Any, Array]]) -> None:
        """`complete` with an error word of its own. Raises if a kernel has set it."""
        word = np.zeros(1, np.int64)
        if self.checks_indices:
            memory[-1] = self.device.mirror(word, filled=True)
            results.append((memory[-1], word))
        self.complete(launch, memory, results)
        if word[0]:
            raise self.error(int(word[0]))

    def error(self, word: int) -> InputError:
        """What a call raises if it ends with this error word."""
        return reported_error(word, itertools.chain(*self.program.plan.failures))
