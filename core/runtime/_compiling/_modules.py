"""Deal a program's kernels into modules, and build the first ones while the rest are scheduled."""

import collections
import contextlib
import math
import threading
from collections.abc import Callable, Sequence

from treadle.runtime._compiling._lowered import build_module
from treadle.runtime._compiling._program import Code, module_source, partition
from treadle.runtime._device import Device

_LONGEST = 1 << 20  # characters of a module, about. It bounds a compiler's memory.
_SHORTEST = 24_000  # of an early module. GCC takes about four times as long for it as for none.


class Modules:
    """Which kernels share a module. That depends on their sources alone, and never on timing."""

    def __init__(self, at_once: int, on_full: Callable[[str], None]) -> None:
        self.codes: list[Code] = []
        self._at_once, self._on_full = at_once, on_full
        self._early: list[tuple[int, ...]] = []
        self._start = self._dealt = self._waiting = 0  # a kernel's number, and two lengths

    def add(self, code: Code) -> None:
        wanted = min(max(_SHORTEST, self._dealt // 4), _LONGEST)  # so that modules stay few
        if self._at_once > 1 and self._waiting >= wanted:
            self._early.append(tuple(range(self._start, len(self.codes))))
            self._on_full(module_source([one.source for one in self.codes[self._start :]]))
            self._start, self._dealt = len(self.codes), self._dealt + self._waiting
            self._waiting = 0
        self.codes.append(code)
        self._waiting += len(code.source.text)

    def finish(self) -> tuple[tuple[int, ...], ...]:
        """All the modules. The early ones come last, since they may be under way already."""
        rounds = max(1, math.ceil(self._waiting / (self._at_once * _LONGEST)))
        rest = partition(self.codes[self._start :], self._at_once * rounds)
        late = [tuple(self._start + k for k in module) for module in rest]
        return (*late, *reversed(self._early))


class Builder:
    """Builds each module once. Its threads work ahead, and none of them goes on after `close`."""

    def __init__(self, device: Device, threads: int = 0) -> None:
        self._device = device
        self._pending = collections.deque[Callable[[], object]]()
        self._turns: Sequence[threading.Lock] = [threading.Lock() for _ in range(threads)]
        self._claims: dict[str, threading.Lock] = {}
        self._binaries: dict[str, bytes] = {}

    def binary(self, source: str) -> bytes:
        with self._claims.setdefault(source, threading.Lock()):
            if source not in self._binaries:
                self._binaries[source] = build_module(self._device, source)
            return self._binaries[source]

    def build_ahead(self, source: str) -> None:
        self.do_ahead(lambda: self.binary(source))

    def do_ahead(self, job: Callable[[], object]) -> None:
        """The job may never run, and its error is dropped. Whoever needs it must do it again."""
        self._pending.append(job)
        if turn := next((turn for turn in self._turns if not turn.locked()), None):
            thread = threading.Thread(target=self._work, args=[turn], name="treadle", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread can start
                thread.start()

    def _work(self, turn: threading.Lock) -> None:
        with turn, contextlib.suppress(Exception):  # or the IndexError when no job is left
            while True:
                self._pending.popleft()()

    def close(self) -> None:
        self._pending.clear()
        for turn in self._turns:
            with turn:
                pass
