"""Run a plan on a device: prepare the weights once, then launch on every call."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import attrs
import numpy as np

from treadle.ir import Array, Index, Lifetime, Shape, Size, evaluate_index
from treadle.ir._indices._overflow import fits_up_to, require_64_bits
from treadle.runtime._device import Call
from treadle.runtime._memory._arrays import Argument, DeviceArray
from treadle.runtime._memory._layouts import Layouts
from treadle.runtime._memory._pages import SMALLEST, on_used_pages
from treadle.runtime._running._arena import Arena, Driver
from treadle.runtime._running._backups import restored_on_failure, slots_at_risk
from treadle.runtime._running._driver import python_driver
from treadle.runtime._running._loaded import Launcher, Loaded
from treadle.runtime._running._weights import Weights, prepare
from treadle.runtime._shortage import MOST_BYTES, shortage

_SHAPES_KEPT = 64
_VAST = 1 << 36  # bytes
_PLAIN = 0x101  # NumPy's flags C_CONTIGUOUS and ALIGNED

_Output = tuple[int, tuple[int, ...], np.dtype[Any], int]  # position, shape, dtype and bytes


@attrs.frozen
class InPlace:
    """Says that a graph's last outputs go to the memory of these inputs, and are not returned."""

    inputs: tuple[int, ...]
    keeps_old: bool
    """Whether other outputs hold what is overwritten, so that a kernel may fail."""
    undo: Callable[[Sequence[Argument], tuple[int, ...], Sequence[Argument]], None] | None = None
    """What puts that back, given the arguments, the sizes and the outputs of a failed call."""
    backs_up: bool = False
    """Whether the runtime must itself copy each input that a failure could leave changed."""


class CannotOverwriteError(Exception):
    """The passes have made a program that could fail and leave its arguments changed."""


@attrs.frozen
class _Shaped:
    """The plan with its sizes filled in."""

    calls: list[Call]
    scratch: list[tuple[int, int]]
    outputs: list[_Output]


@attrs.define
class _Frame:
    """What one call has to itself: an arena, the error word, and launchers bound to them."""

    memory: list[Any]
    word: Array | None
    capacities: dict[int, int] = attrs.Factory(dict)
    bound: dict[tuple[int, ...], tuple[Launcher, list[_Output]]] = attrs.Factory(dict)


class _Shaper:
    """Fills in sizes. A decoder has new ones in every call, so its layers share the arithmetic."""

    def __init__(self, loaded: Loaded) -> None:
        plan = loaded.program.plan
        indices: dict[Index, int] = {}
        rows: dict[tuple[int, ...], int] = {}

        def index(value: Index) -> int:
            return indices.setdefault(value, len(indices))

        def row(values: Shape) -> int:
            return rows.setdefault(tuple(map(index, values)), len(rows))

        self._launches = [(*loaded.parts(c), row(c.sizes), index(c.groups)) for c in plan.launches]
        self._scratch = [
            (k, index(slot.nbytes))
            for k, slot in enumerate(plan.slots)
            if slot.lifetime is Lifetime.SCRATCH
        ]
        self._outputs = [
            (position, row(type_.shape), type_.dtype.numpy, index(plan.slots[k].nbytes))
            for position, (k, type_) in enumerate(plan.outputs)
        ]
        self._loaded, self._indices, self._rows = loaded, list(indices), list(rows)
        self._safe: set[tuple[int, ...]] = set()

    def _refuse_overflow(self, sizes: dict[Size, int]) -> None:
        """Sizes that round up to the same powers of two mostly share one answer."""
        bound = self._loaded.program.plan.bound
        rounded = tuple([1 << int(value).bit_length() for value in sizes.values()])
        if rounded in self._safe:
            return
        if fits_up_to(bound, dict(zip(sizes, rounded, strict=True))):
            self._safe.add(rounded)
        else:
            slots = self._loaded.program.plan.slots
            if (nbytes := max(evaluate_index(s.nbytes, sizes) for s in slots)) > MOST_BYTES:
                raise shortage(self._loaded.device.name, nbytes)  # which is the plainer cause
            require_64_bits(bound, sizes)

    def __call__(self, values: tuple[int, ...]) -> _Shaped:
        loaded = self._loaded
        sizes = dict(zip(loaded.program.plan.sizes, values, strict=True))
        self._refuse_overflow(sizes)
        numbers = [evaluate_index(index, sizes) for index in self._indices]
        rows = [tuple([numbers[k] for k in row]) for row in self._rows]
        calls = [
            Call(function, slots, rows[row], numbers[groups], threads)
            for function, slots, threads, row, groups in self._launches
            if numbers[groups]
        ]
        return _Shaped(
            calls,
            [(slot, numbers[nbytes]) for slot, nbytes in self._scratch],
            [(k, rows[shape], dtype, numbers[n]) for k, shape, dtype, n in self._outputs],
        )


class Executable:
    """A program with its weights. Threads may call it at once: each call has its own frame.

    A call works only on the slots of its arguments and outputs. `layouts` takes over the calls
    whose arguments are better read in place than copied.
    """

    def __init__(
        self,
        loaded: Loaded,
        weights: Weights,
        layouts: Layouts | None = None,
        in_place: InPlace | None = None,
    ) -> None:
        plan = loaded.program.plan
        if any(launch.kernel in plan.host_calls for launch in plan.launches):
            plan = plan.with_allocations()  # only a driver can stop between two kernels
            loaded = attrs.evolve(loaded, program=attrs.evolve(loaded.program, plan=plan))
        self._loaded, self._shaped = loaded, functools.lru_cache(_SHAPES_KEPT)(_Shaper(loaded))
        used = plan.slots_of_run
        arguments = [slot for slot in plan.inputs if plan.slots[slot].lifetime is Lifetime.INPUT]
        self._positions = [k for k, slot in enumerate(arguments) if slot in used]
        self._slots = [*(arguments[k] for k in self._positions), *(k for k, _ in plan.outputs)]
        self._layouts, self._direct = layouts, loaded.device.runs_on_arrays
        self._at_risk: list[int] = []
        if in_place and in_place.backs_up:
            at_risk = slots_at_risk(loaded.program)
            self._at_risk = [n for n, k in enumerate(self._positions) if arguments[k] in at_risk]
        elif in_place and not plan.is_straight:
            raise CannotOverwriteError("its plan may stop half way")
        elif in_place and loaded.checks_indices and not in_place.keeps_old:
            raise CannotOverwriteError("its kernels have checks that its graph lacks")
        written = {slot for launch in plan.launches for slot in launch.written}
        self._overwritten = [
            (place, k) for place, k in enumerate(self._positions) if arguments[k] in written
        ]
        self._undo = in_place.undo if in_place else None
        self._frames: list[_Frame] = []
        self._drivers: list[tuple[Arena, Driver]] | None = None if plan.is_straight else []
        self._memory = prepare(loaded, weights)

    def __call__(
        self, arguments: Sequence[Argument], sizes: tuple[int, ...], kept: Container[int] = ()
    ) -> list[Any]:
        loaded, direct, layouts, given = self._loaded, self._direct, self._layouts, []
        for position in self._positions:
            array = arguments[position]
            if (
                type(array) is np.ndarray
                and array.flags.num & _PLAIN == _PLAIN
                and array.dtype.isnative
            ):
                given.append(array if direct else loaded.mirror(array, True))
            elif isinstance(array, DeviceArray) and array._is_plain:
                given.append(array._memory)
            elif layouts and (other := layouts.strided(arguments, sizes)):
                return other[0](other[1], other[2], kept)
            else:
                layouts = None  # it has seen all the arguments
                given.append(loaded.upload(np.asarray(array)))
        run = self._launch if self._drivers is None else self._drive
        if not self._at_risk:
            return run(arguments, given, sizes, kept)
        with restored_on_failure([given[place] for place in self._at_risk]):
            return run(arguments, given, sizes, kept)

    def _launch(
        self,
        arguments: Sequence[Argument],
        given: list[Any],
        sizes: tuple[int, ...],
        kept: Container[int],
    ) -> list[Any]:
        """A call of a straight plan. `given` has the memory of the arguments that it uses."""
        loaded, direct = self._loaded, self._direct
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = self._frame()
        launch, wanted = frame.bound.get(sizes) or self._bind(frame, sizes)
        outputs: list[Argument] = []
        results = []
        for position, shape, dtype, nbytes in wanted:
            if position in kept:
                if direct and nbytes >= SMALLEST:
                    given.append(on_used_pages(nbytes, (nbytes,), np.dtype(np.uint8)))
                else:
                    given.append(loaded.allocate(nbytes))
                outputs.append(DeviceArray(loaded.device, shape, dtype, given[-1]))
                continue
            out = (
                np.empty(shape, dtype) if nbytes < SMALLEST else on_used_pages(nbytes, shape, dtype)
            )
            outputs.append(out)
            if direct:
                given.append(out)
            else:
                given.append(loaded.mirror(out, False))
                results.append((given[-1], out))
        word = frame.word
        try:
            if direct:
                launch(given)
            else:
                if word is not None:
                    results.append((frame.memory[-1], word))
                for place, position in self._overwritten:
                    if isinstance(array := arguments[position], np.ndarray):
                        results.append((given[place], array))
                loaded.complete(launch, given, results)
        except MemoryError:  # a driver may allocate only when a kernel first needs the memory
            wanted_bytes = sum(frame.capacities.values()) + sum(y[3] for y in wanted)
            raise shortage(loaded.device.name, wanted_bytes) from None
        if word is not None and word[0]:  # the frame is not used again, so a word starts at zero
            if self._undo:
                self._undo(arguments, sizes, outputs)
            raise loaded.error(int(word[0]))
        self._frames.append(frame)
        return outputs

    def _drive(
        self,
        arguments: Sequence[Argument],
        given: list[Any],
        sizes: tuple[int, ...],
        kept: Container[int],
    ) -> list[Any]:
        """A call of a plan that has loops, branches, run-time sizes or host calls."""
        assert self._drivers is not None
        try:
            arena, drive = self._drivers.pop()
        except IndexError:
            arena = Arena(self._loaded, self._memory, self._slots[: len(given)])
            drive = self._loaded.device.driver(arena) or python_driver(arena)
        outputs = arena._call(drive, given, sizes, kept)
        self._drivers.append((arena, drive))  # but not after a failure, which leaves it unclean
        return outputs

    def _frame(self) -> _Frame:
        frame = _Frame(list(self._memory), None)
        if self._loaded.checks_indices:
            frame.word = np.zeros(1, np.int64)
            frame.memory[-1] = self._loaded.device.mirror(frame.word, filled=True)
        return frame

    def _bind(self, frame: _Frame, sizes: tuple[int, ...]) -> tuple[Launcher, list[_Output]]:
        loaded, shaped = self._loaded, self._shaped(sizes)
        for _, shape, dtype, nbytes in shaped.outputs:
            if nbytes > _VAST:  # or the complaint would be of the number of work-groups
                on_used_pages(nbytes, shape, dtype)
        for slot, nbytes in shaped.scratch:
            if (capacity := frame.capacities.get(slot, -1)) < nbytes:
                frame.bound.clear()
                frame.memory[slot] = None  # so that the old block is freed first
                # A block that grows once is likely to grow in every call, as a decoder's do.
                frame.capacities[slot] = capacity = max(nbytes, capacity * 9 // 8)
                frame.memory[slot] = loaded.allocate(capacity)
        if len(frame.bound) >= _SHAPES_KEPT:
            del frame.bound[next(iter(frame.bound))]
        launch = loaded.device.bind(shaped.calls, loaded.threads, frame.memory, slots=self._slots)
        frame.bound[sizes] = launch, shaped.outputs
        return launch, shaped.outputs
