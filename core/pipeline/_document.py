"""Read a pipeline file or mapping as plain data that remembers where each part was written."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scalarbool import ScalarBoolean

from treadle._errors import PipelineError, near_match

_MAX_PARTS = 10_000  # far above any real pipeline; it stops aliases that expand without end
_MAX_DEPTH = 100
# Text pasted from a web page has spaces that YAML takes for letters, and no editor shows.
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_CRAMPED_KEY = re.compile(r"[ -]*([\w-]+):[^\s:]")  # YAML reads `max_ops:3` as one word


@attrs.frozen
class Part:
    """A value in a pipeline document."""

    value: Any
    origin: str
    line: int | None = None

    @property
    def place(self) -> str:
        return f"{self.origin}:{self.line}" if self.line else self.origin

    def error(self, message: str) -> PipelineError:
        return PipelineError(f"{self.place}: {message}")

    def _child(self, key: Any) -> Part:
        marks = getattr(getattr(self.value, "lc", None), "data", None) or {}
        return Part(self.value[key], self.origin, marks[key][0] + 1 if key in marks else self.line)

    def text(self, what: str) -> str:
        if self.value is None:
            raise self.error(f"{what} must be a name, but it is empty")
        if not isinstance(self.value, str):
            raise self.error(f"{what} must be a name, not {self.plain()!r}")
        return str(self.value)

    def items(self, what: str) -> list[Part]:
        if not isinstance(self.value, list | tuple | None):
            raise self.error(f"{what} must be a list")
        return [self._child(position) for position in range(len(self.value or ()))]

    def fields(self, what: str, known: Collection[str] | None = None) -> dict[str, Part]:
        if not isinstance(self.value, Mapping | None):
            raise self.error(f"{what} must be a mapping")
        fields = {str(key): self._child(key) for key in self.value or ()}
        for key, part in fields.items():
            if _NO_BREAK_SPACE in key and known is not None:
                raise part.error(f"{key!r} has a no-break space; replace it with a plain one")
            if known is not None and key not in known:
                raise part.error(f"{key!r} is not a key of {what}. {near_match(key, known)}")
        return fields

    def plain(self) -> Any:
        """The value in built-in types."""
        if isinstance(self.value, Mapping):
            return {key: part.plain() for key, part in self.fields("").items()}
        if isinstance(self.value, list):
            return [part.plain() for part in self.items("")]
        if isinstance(self.value, ScalarBoolean):  # one with an anchor, which is an int
            return bool(self.value)
        kinds = (kind for kind in (bool, int, float, str) if isinstance(self.value, kind))
        return next((kind(self.value) for kind in kinds), self.value)


def read_document(path: Path) -> Part:
    """Parse a YAML file. No tag runs code, and a duplicate key is an error."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise PipelineError(f"cannot read the pipeline {path}: {error.strerror}") from None
    too_deep = PipelineError(f"{path}: it is nested more than {_MAX_DEPTH} deep")
    try:
        value = YAML(typ="rt", pure=True).load(data)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise Part(None, str(path), line).error(_syntax_problem(error, data)) from None
    except ReaderError as error:
        raise PipelineError(
            f"{path}: not readable text at position {error.position} ({error.reason})."
            " Save the file as UTF-8."
        ) from None
    except RecursionError:
        raise too_deep from None
    except Exception as error:  # a tag such as !!bool converts its text unchecked
        raise PipelineError(f"{path}: not valid YAML: {error}") from None
    if value is None:
        raise PipelineError(f"{path}: it is empty, but a pipeline must say 'version: 1'")
    pending, count = [(value, 0)], 0
    while pending:
        (part, depth), count = pending.pop(), count + 1
        if count > _MAX_PARTS:
            raise PipelineError(f"{path}: it expands to more than {_MAX_PARTS} values")
        if depth > _MAX_DEPTH:
            raise too_deep
        if isinstance(part, Mapping | list):
            inner = part.values() if isinstance(part, Mapping) else part
            pending += [(each, depth + 1) for each in inner]
    return Part(value, str(path), 1)


def _syntax_problem(error: MarkedYAMLError, data: bytes) -> str:
    """The cause in a user's terms, for the slips that the parser's own words do not explain."""
    lines = data.decode("utf-8-sig", errors="replace").splitlines()
    problem, mark = error.problem or "", error.problem_mark
    line = lines[mark.line] if mark and mark.line < len(lines) else ""
    if repr("\t") in problem:
        if line.strip() and not line[: mark.column].strip():
            return "this line is indented with a tab; indent with spaces"
        return "this line has a tab; replace it with a space, and indent with spaces"
    if line.startswith("```"):
        return "this line is a Markdown code fence; delete it, and the one at the end"
    if error.context and problem.startswith(("but ", "expected ")):
        problem = f"{error.context}, {problem}"
    for number, text in enumerate(lines, 1):
        if _NO_BREAK_SPACE in text.partition("#")[0]:
            return f"{problem}. Line {number} has a no-break space; replace it with a plain one."
        if cramped := _CRAMPED_KEY.match(text):
            return f"{problem}. Line {number} needs a space after '{cramped[1]}:'."
    return problem
