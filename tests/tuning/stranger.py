"""A plugin for `x + 1`, with a slow first guess and candidates that misbehave."""

import ctypes
import os
import time
from pathlib import Path

import attrs

from treadle.ir import KernelBuilder, Load
from treadle.pipeline import Choice, Scheduler, hook
from treadle.schedule import Schedule

TREADLE_API = 1


def kernels(group, delay=0, addend=1, skipped=0):
    (x,), (y,), k = group.sources.values(), group.results.values(), KernelBuilder()
    junk = k.private(x.dtype, ())[()]
    k.store(junk, Load(x[0]))
    with k.loop(delay):
        k.store(junk, Load(junk) * 0.5 + 1)
    with k.loop(x.size - skipped) as i:
        k.store(y[i], Load(x[i]) + addend + Load(junk) * 0)
    return [k.finish()]


def build(group, kind):
    if log := os.environ.get("STRANGER_LOG"):
        with open(log, "a") as file:
            print(kind, os.getpid(), time.time(), file=file)
    if kind == "crashes":
        ctypes.string_at(0)
    if kind == "hangs" or (kind == "waits" and Path("wait").exists()):
        time.sleep(600)
    if kind == "raises":
        raise KeyError("no such tile")
    delay = {"slow": 200_000, "slower": 2_000_000}.get(kind, 0)
    return kernels(group, delay, 1 + (kind == "wrong"), kind == "lazy")


@attrs.frozen
class Stranger(Scheduler):
    name = "stranger"
    kinds: tuple[str, ...] = ()

    def refusal(self, group, traits):
        return None

    def candidates(self, group, traits):
        for kind in ("slow", *self.kinds):
            if kind == "steps":
                yield Schedule(group)
            elif kind.startswith("kernels"):
                yield kernels(group, int(kind.removeprefix("kernels")))
            elif kind == "ends":
                raise IndexError("no more")
            else:
                yield Choice({"kind": kind}, lambda kind=kind: build(group, kind))


@hook
def treadle_schedulers():
    return [Stranger]
