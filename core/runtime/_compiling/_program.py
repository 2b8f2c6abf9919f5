"""A compiled program short of its binaries, and the modules that it is built in."""

from collections.abc import Sequence

import attrs

from treadle.ir import Plan
from treadle.runtime._device import Source


@attrs.frozen
class Code:
    """What is left of a kernel once it has been emitted."""

    source: Source
    digest: str
    threads: int
    checks_indices: bool


@attrs.frozen
class Program:
    """A plan, its kernels, and the kernels of each module."""

    plan: Plan
    kernels: tuple[Code, ...]
    modules: tuple[tuple[int, ...], ...]


def module_source(sources: Sequence[Source]) -> str:
    support = dict.fromkeys(piece for source in sources for piece in source.support)
    return "\n".join([*support, *(f"\n{source.text}" for source in sources)]) + "\n"


def partition(kernels: Sequence[Code], count: int) -> tuple[tuple[int, ...], ...]:
    """Deal the kernels into at most `count` modules of about equal length."""
    modules: list[list[int]] = [[] for _ in range(min(count, len(kernels)))]
    lengths = [len(code.source.text) for code in kernels]
    totals = [0] * len(modules)
    for number in sorted(range(len(kernels)), key=lambda k: -lengths[k]):
        shortest = totals.index(min(totals))
        modules[shortest].append(number)
        totals[shortest] += lengths[number]
    return tuple(tuple(sorted(module)) for module in modules)
