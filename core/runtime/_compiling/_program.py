"""A compiled program short of its binaries, and its form in the disk cache."""

import base64
import enum
import json
from collections.abc import Sequence
from typing import Any

import attrs

from treadle.ir import (
    DType,
    Failure,
    Launch,
    Least,
    Lifetime,
    Plan,
    Quotient,
    Remainder,
    Size,
    Slot,
    Sum,
    TensorType,
)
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


_RECORDS = (Program, Code, Source, Plan, Slot, Launch, TensorType, Sum, Quotient, Remainder, Least)
_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in (*_RECORDS, Failure, DType, Lifetime)}


def encode(program: Program) -> bytes:
    def record(value: Any) -> dict[str, Any]:
        if isinstance(value, Size):
            return {"size": program.plan.sizes.index(value)}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        fields = (
            [value.value] if isinstance(value, enum.Enum) else attrs.astuple(value, recurse=False)
        )
        return {type(value).__name__: fields}

    return json.dumps(program, default=record).encode()


def decode(data: bytes, sizes: Sequence[Size]) -> Program:
    """The program, in terms of the sizes of the graph that found it in the cache."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    def revive(record: dict[str, Any]) -> Any:
        ((kind, content),) = record.items()
        if kind == "size":
            return sizes[content]
        if kind == "bytes":
            return base64.b64decode(content)
        if kind == "Plan":
            *fields, failures, bound = frozen(content)
            return Plan(*fields, failures=failures, bound=bound)
        return _CLASSES[kind](*frozen(content))

    program: Program = json.loads(data, object_hook=revive)
    return program
