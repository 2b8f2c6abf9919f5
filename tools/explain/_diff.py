"""Diff two texts of IR, so that a value that was only renumbered is no change.

Lines are aligned with their names masked. An aligned pair is unchanged if its names refer to
definitions that are aligned too, so swapped operands still show. Removed lines are printed in the
new numbering, and a name that the new text lacks gets a prime.
"""

import itertools
import re
from collections.abc import Sequence
from typing import TypeAlias

import attrs

_NAME = re.compile(r"(%\w+|\b[a-z]+_\d+\b)")
_CONTEXT = 2

_Place: TypeAlias = tuple[int, int]  # a line, and a piece of it


@attrs.frozen
class Diff:
    """Each line starts with `+`, `-`, a space, or `@` where unchanged lines are left out."""

    added: int = 0
    removed: int = 0
    lines: tuple[str, ...] = ()


class _Text:
    """Each line in pieces, of which the odd ones are names, and where those are defined."""

    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self.pieces = [_NAME.split(line) for line in self.lines]
        self.masked = [tuple(pieces[::2]) for pieces in self.pieces]
        self.referents: list[list[_Place]] = []
        first: dict[str, _Place] = {}
        scopes: dict[int, dict[str, _Place]] = {}  # by indent: a group's body numbers afresh
        for number, (line, pieces) in enumerate(zip(self.lines, self.pieces, strict=True)):
            indent = len(line) - len(line.lstrip())
            if not line.lstrip().startswith((")", "} else")):  # these end no input's scope
                scopes = {depth: names for depth, names in scopes.items() if depth <= indent}
            row = []
            for k in range(1, len(pieces), 2):
                name = pieces[k]
                if "graph(" in pieces[k - 1]:
                    indent += 1
                if name[0] == "%" and pieces[k + 1].startswith((": ", " = ")):
                    scopes.setdefault(indent, {})[name] = number, k
                scope = next((s for s in reversed(scopes.values()) if name in s), first)
                row.append(scope.setdefault(name, (number, k)))
            self.referents.append(row)
            if all(place != number for place, _ in row):  # or every `return` would look alike
                self.masked[number] += tuple(part for at, _ in row for part in self.masked[at])


def _align(old: Sequence[object], new: Sequence[object]) -> dict[int, int]:
    """A longest common subsequence, a row of bits at a time.

    `difflib` takes cubic time on IR, in which a few lines repeat thousands of times.
    """
    places: dict[object, int] = {}
    for k, line in enumerate(new):
        places[line] = places.get(line, 0) | 1 << k
    rows = [full := (1 << len(new)) - 1]  # bit k is clear where new[k] lengthens the subsequence
    for line in old:
        matches = rows[-1] & places.get(line, 0)
        rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & full)
    pairs, i, j = {}, len(old), len(new)
    while i and j:
        if old[i - 1] == new[j - 1]:
            i, j = i - 1, j - 1
            pairs[i] = j
        elif rows[i] >> (j - 1) & 1:
            j -= 1
        else:
            i -= 1
    return dict(reversed(pairs.items()))


def diff(before: str, after: str) -> Diff:
    if before == after:
        return Diff()
    old, new = _Text(before), _Text(after)
    pairs = _align(old.masked, new.masked)

    def renamed(number: int) -> str:
        pieces = old.pieces[number].copy()
        pieces[1::2] = [
            new.pieces[pairs[line]][k] if line in pairs else f"{old.pieces[line][k]}'"
            for line, k in old.referents[number]
        ]
        return "".join(pieces)

    kept = [
        (i, j)
        for i, j in pairs.items()
        if [(pairs.get(line), k) for line, k in old.referents[i]] == new.referents[j]
    ]
    lines: list[str] = []
    for (i0, j0), (i, j) in itertools.pairwise([(-1, -1), *kept, (len(old.lines), len(new.lines))]):
        lines += [f"-{renamed(number)}" for number in range(i0 + 1, i)]
        lines += [f"+{line}" for line in new.lines[j0 + 1 : j]]
        lines += [f" {line}" for line in new.lines[j : j + 1]]
    changed = [k for k, line in enumerate(lines) if line[0] != " "]
    near = {k + step for k in changed for step in range(-_CONTEXT, _CONTEXT + 1)}
    shown: list[str] = []
    for is_near, run in itertools.groupby(enumerate(lines), lambda item: item[0] in near):
        texts = [line for _, line in run]
        shown += texts if is_near or len(texts) == 1 else [f"@ {len(texts)} lines unchanged"]
    added = sum(lines[k][0] == "+" for k in changed)
    return Diff(added, len(changed) - added, tuple(shown)) if changed else Diff()
