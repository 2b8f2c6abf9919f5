"""Generate the function that tells whether a trace still holds, and fetches what it captured."""

import operator
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import attrs

Check: TypeAlias = Callable[[Sequence[Any]], list[Any] | None]
"""From the leaves of the arguments to the captured values, or None if the trace is out of date."""
MISSING = object()
_IMMUTABLE_TYPE = 1 << 8  # a flag of the classes that are written in C
_STANDARD = sys.stdlib_module_names


@attrs.frozen
class Source:
    """The variable that holds a value in the guard, and a name for it that outlasts the trace."""

    name: str
    path: tuple[object, ...]

    def __str__(self) -> str:
        return self.name


@attrs.define
class Guard:
    """Repeats each read of the trace."""

    retrace_reason: str | None = None
    """The first thing that the trace did which a guard cannot follow, if there is one."""
    captured: list[Any] = attrs.Factory(list)
    _lines: list[str] = attrs.Factory(list)
    _constants: dict[str, Any] = attrs.Factory(lambda: {"MISSING": MISSING})
    _results: list[str] = attrs.Factory(list)
    _distinct: list[str] = attrs.Factory(list)
    _classes: set[type] = attrs.Factory(set)

    def constant(self, value: object) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def read(self, expression: str, *path: object) -> Source:
        self._lines.append(f"{(name := f'v{len(self._lines)}')} = {expression}")
        return Source(name, path)

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")

    def require_same(self, source: object, value: object) -> None:
        self.require(f"{source} is {self.constant(value)}")

    def require_equal(self, source: Source, value: object) -> None:
        # Equality would confuse 0.0 with -0.0, and 1 with True.
        old, text = self.constant(value), self.constant(repr(value))
        self.require(
            f"{source} is {old} or type({source}) is type({old}) and repr({source}) == {text}"
        )

    def require_keys(self, source: Source, keys: Collection[object], spell: Any) -> None:
        """A dict or a set must have these keys in this order, as `spell` describes them."""
        old, same = self.constant(list(keys)), self.constant(operator.is_)
        self.require(
            f"len({source}) == {len(keys)} and (all(map({same}, {source}, {old}))"
            f" or {self.constant(spell)}({source}) == {self.constant(spell(keys))})"
        )

    def require_members(self, kind: type) -> None:
        """Python finds a special method without a read that the trace sees, so none may appear."""
        if kind not in self._classes:
            self._classes.add(kind)
            self.require_same(f"{self.constant(kind)}.__mro__", kind.__mro__)
            for base in kind.__mro__:
                if not base.__flags__ & _IMMUTABLE_TYPE and base.__module__ not in _STANDARD:
                    members = vars(base)
                    self.require(f"[*{self.constant(members)}] == {self.constant([*members])}")

    def require_distinct(self, source: Source) -> None:
        """The value must stay another object than all the others that are named here."""
        self._distinct.append(f"id({source})")

    def capture(self, source: object, value: object) -> int:
        """Have each call fetch the value. Gives its position among those that are fetched."""
        self._results.append(str(source))
        self.captured.append(value)
        return len(self.captured) - 1

    def build(self) -> Check:
        lines = list(self._lines)
        if len(self._distinct) > 1:
            lines.append(f"if len({{{', '.join(self._distinct)}}}) < {len(self._distinct)}: return")
        lines.append(f"return [{', '.join(self._results)}]")
        body = "".join(f"        {line}\n" for line in lines)
        errors = "AttributeError, LookupError, TypeError, ValueError"  # the state has another form
        scope = dict(self._constants)
        exec(
            f"def check(leaves):\n    try:\n{body}    except ({errors}):\n        return None",
            scope,
        )
        check: Check = scope.pop("check")
        return check
