"""The cases of operations.py: each call of the two tables, on some dtypes and shapes."""

import dataclasses
import math
import random
import re
from collections.abc import Iterator

from operation_cases import numpy_calls, torch_calls
from operation_cases.calls import Calls

SIZES = {"usual": 10**6, "large": 10**7}
TABLES = {"numpy": numpy_calls.TABLE, "torch": torch_calls.TABLE}
FAMILIES = list(dict.fromkeys(calls.family for table in TABLES.values() for calls in table))


@dataclasses.dataclass(frozen=True)
class Case:
    peer: str
    family: str
    text: str
    dtype: str
    layout: str
    """The name of the shape of `x` and its like, or "" if the text gives its own shapes."""
    axis: int
    size: str
    gradient: bool

    @property
    def shape(self) -> tuple[int, ...]:
        n = SIZES[self.size]
        side = math.isqrt(n)
        shapes = {"square": (side, side), "wide": (8, n // 8), "tall": (n // 8, 8)}
        return (shapes | {"tiny": (n // 3, 3)}).get(self.layout, (n,))

    @property
    def name(self) -> str:
        """All but the size."""
        axis = f"axis={self.axis}" if _has_axis(self.text) and len(self.shape) > 1 else ""
        words = self.dtype, self.layout, axis, "gradient" if self.gradient else ""
        return f"{self.text} [{' '.join(filter(None, words))}]"


def _has_axis(text: str) -> bool:
    return bool(re.search(r"\baxis\b(?!=)", text))


def _forms(calls: Calls, text: str, seed: int | None) -> Iterator[tuple[str, str, int]]:
    """Each dtype with each shape and axis or, given a seed, a sample that has each shape once."""
    dtypes, layouts = calls.dtypes.split(), calls.layouts.split() or [""]
    axes = [0, 1] if _has_axis(text) else [0]
    if seed is None:
        for dtype in dtypes:
            for layout in layouts:
                yield from ((dtype, layout, a) for a in (axes if layout != "long" else [0]))
        return
    chance = random.Random(f"{seed} {text}")
    chance.shuffle(dtypes)
    chance.shuffle(layouts)
    for k in range(max(len(layouts), min(len(dtypes), 2))):
        layout = layouts[k % len(layouts)]
        yield dtypes[k % len(dtypes)], layout, 0 if layout == "long" else chance.choice(axes)


def cases(sizes: list[str], seed: int | None) -> Iterator[Case]:
    for peer, table in TABLES.items():
        for calls in table:
            for text in calls.texts():
                for form in _forms(calls, text, seed):
                    for size in sizes:
                        yield Case(peer, calls.family, text, *form, size, calls.gradient)
