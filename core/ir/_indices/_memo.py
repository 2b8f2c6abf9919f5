"""Remember what index algebra has worked out, for as long as that can help.

Each compile makes variables of its own, so little of what it leaves serves the next. Left to reach
their limits, the tables would grow for thousands of compiles.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_COMPILES_KEPT = 10  # so that a process with a few programs never spends time on freeing them
_compiles = itertools.count(1)
_tables: list[Any] = []


def memoised(size: int, *, typed: bool = False) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        _tables.append(table := functools.lru_cache(size, typed)(function))
        return cast(F, table)

    return decorate


def note_compile() -> None:
    if next(_compiles) % _COMPILES_KEPT == 0:
        for table in _tables:
            table.cache_clear()
