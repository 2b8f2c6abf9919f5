"""Resolve a pipeline document into passes and schedulers."""

from __future__ import annotations

import contextlib
import itertools
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from treadle._errors import PipelineError, near_match
from treadle.ir import DeviceClass
from treadle.pipeline._document import Part, read_document
from treadle.pipeline._extensions import Pass, Scheduler
from treadle.pipeline._order import check_order
from treadle.pipeline._registry import Entry, registry

PipelineSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

VERSION = 1
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
UNPACKAGED = "<instance>"
_MAX_EXTENDS = 64
_serials = itertools.count()
_KEYS = (
    *("version", "extends", "passes", "insert", "remove", "options", "schedulers"),
    *("backend", "device_class", "compare", "tuning"),
)


@attrs.frozen
class Pipeline:
    """A resolved pipeline. The entries hold instances, with their options set."""

    passes: tuple[Entry, ...] = ()
    schedulers: tuple[Entry, ...] = ()
    backend: str | None = None
    device_class: DeviceClass | None = None
    compare: bool = False
    backend_place: str = ""
    """Where `backend` was written, for the error if it cannot be had."""
    tuning: str | None = None
    removed_schedulers: frozenset[str] = frozenset()
    """The qualified names of those that `remove` took out, which a tuning file may still name."""

    @property
    def is_packaged(self) -> bool:
        """Whether all its code is installed, so that a key can cover it."""
        return all(entry.owner != UNPACKAGED for entry in self.passes + self.schedulers)


@attrs.frozen
class _Removed(Entry):
    """An entry that `remove` took out, until the last document has been read.

    It keeps its place, so that a document which extends this one can still name it.
    """


def load_pipeline(source: PipelineSource) -> Pipeline:
    """The pipeline for a built-in name, a path or a mapping."""
    if isinstance(source, Mapping):
        pipeline = _resolve(Part({"version": VERSION, **source}, "pipeline"), ())
    elif isinstance(source, str | os.PathLike):
        pipeline = _load(source, ())
    else:
        raise PipelineError(f"a pipeline is a name, a path or a mapping, not {source!r}")
    passes, schedulers = _kept(pipeline.passes), _kept(pipeline.schedulers)
    removed = {e.qualified for e in pipeline.schedulers} - {e.qualified for e in schedulers}
    return attrs.evolve(
        pipeline, passes=passes, schedulers=schedulers, removed_schedulers=frozenset(removed)
    )


def _kept(entries: Sequence[Entry]) -> tuple[Entry, ...]:
    return tuple(entry for entry in entries if not isinstance(entry, _Removed))


def _check_path(name: str | os.PathLike[str]) -> None:
    with contextlib.suppress(UnicodeError):
        if b"\0" not in os.fsencode(name):
            return
    raise PipelineError(f"{str(name)!r} cannot be the name of a file")


def _load(name: str | os.PathLike[str], chain: tuple[Path, ...]) -> Pipeline:
    _check_path(name)
    path = BUILT_IN.get(name) if isinstance(name, str) else None
    path = path or (chain[-1].parent if chain else Path()) / name
    if not path.suffix and len(Path(name).parts) == 1 and not os.path.exists(path):
        raise PipelineError(f"no pipeline named {str(name)!r}. {near_match(name, BUILT_IN)}")
    if os.path.realpath(path) in map(os.path.realpath, chain):
        raise PipelineError(f"'extends' goes in a circle: {' -> '.join(map(str, (*chain, path)))}")
    if len(chain) > _MAX_EXTENDS:
        raise PipelineError(f"'extends' goes through more than {_MAX_EXTENDS} files")
    return _resolve(read_document(path), (*chain, path))


def _resolve(document: Part, chain: tuple[Path, ...]) -> Pipeline:
    fields = document.fields("a pipeline", _KEYS)
    if "version" not in fields:
        raise document.error(f"a pipeline must say 'version: {VERSION}'")
    if (version := fields["version"].plain()) not in (VERSION, str(VERSION)) or version is True:
        raise fields["version"].error(f"this release reads version {VERSION}, not {version!r}")
    if "extends" in fields and "passes" in fields:
        raise fields["passes"].error("give either 'extends' or 'passes', not both")
    if "extends" in fields:
        parent = fields["extends"].value
        if not isinstance(parent, os.PathLike):
            parent = fields["extends"].text("'extends'")
        try:
            base = _load(parent, chain)
        except PipelineError as error:
            raise fields["extends"].error(str(error)) from None
    else:
        base = Pipeline() if chain[-1:] == (BUILT_IN["default"],) else _load("default", ())

    def listed(key: str) -> list[Part]:
        return fields[key].items(repr(key)) if key in fields else []

    passes = [_entry("pass", p) for p in listed("passes")] if "passes" in fields else [*base.passes]
    for part in listed("insert"):
        _insert(passes, part)
    schedulers = [
        entry
        for part in listed("schedulers")
        for entry in (
            _load("default", ()).schedulers
            if part.value == "default"
            else [_entry("scheduler", part)]
        )
    ] or list(base.schedulers)
    for part in listed("remove"):
        _remove(passes, schedulers, part)
    for name, part in fields["options"].fields("'options'").items() if "options" in fields else ():
        both = passes + schedulers
        for position in _positions(both, attrs.evolve(part, value=name)):
            both[position] = _configure(both[position], part)
        passes, schedulers = both[: len(passes)], both[len(passes) :]
    check_order(_kept(passes))
    if "tuning" in fields:
        base = attrs.evolve(base, tuning=_tuning(fields["tuning"], chain))
    return _settings(attrs.evolve(base, passes=tuple(passes), schedulers=tuple(schedulers)), fields)


def _tuning(part: Part, chain: tuple[Path, ...]) -> str:
    name = part.value if isinstance(part.value, os.PathLike) else part.text("'tuning'")
    _check_path(name)
    folder = chain[-1].parent if chain else Path()
    return "none" if name == "none" else str(folder.absolute() / os.path.expanduser(name))


def _settings(pipeline: Pipeline, fields: dict[str, Part]) -> Pipeline:
    if part := fields.get("backend"):
        pipeline = attrs.evolve(pipeline, backend=part.text("'backend'"), backend_place=part.place)
    if part := fields.get("device_class"):
        if part.value not in ("cpu", "gpu"):
            raise part.error(f"'device_class' must be cpu or gpu, not {part.plain()!r}")
        pipeline = attrs.evolve(pipeline, device_class=DeviceClass(part.value))
    if part := fields.get("compare"):
        if not isinstance(part.plain(), bool):
            raise part.error(f"'compare' must be true or false, not {part.plain()!r}")
        pipeline = attrs.evolve(pipeline, compare=part.plain())
    return pipeline


def _entry(kind: str, part: Part, extra_keys: tuple[str, ...] = ()) -> Entry:
    """The entry for a name, an instance, or a mapping that holds either one and its options."""
    if isinstance(part.value, Mapping):
        fields = part.fields(f"a {kind}", (kind, "options", *extra_keys))
        if kind not in fields:
            raise part.error(f"this entry needs the key {kind!r}")
        named, options = fields[kind], fields.get("options", attrs.evolve(part, value=None))
    else:
        named, options = part, attrs.evolve(part, value=None)
    if isinstance(named.value, Pass if kind == "pass" else Scheduler):
        name = getattr(named.value, "name", type(named.value).__name__)
        return _configure(
            Entry(name, UNPACKAGED, named.value, named.place, next(_serials)), options
        )
    if isinstance(named.value, type):
        raise named.error(f"give an instance, as in {named.value.__name__}(), not the class")
    name = named.text(f"a {kind}")
    try:
        found = registry().find(kind, name)
    except PipelineError as error:
        raise named.error(str(error)) from None
    return _configure(attrs.evolve(found, place=named.place, serial=next(_serials)), options)


def _configure(entry: Entry, options: Part) -> Entry:
    """An entry that holds an instance with these options, given one with a class or instance."""
    cls = entry.item if isinstance(entry.item, type) else type(entry.item)
    fields = {field.alias: field for field in attrs.fields(cls) if field.init}
    given = options.fields(f"the options of {entry.name!r}", fields)
    values = {name: _typed(cls, fields[name].name, part) for name, part in given.items()}
    if entry.item is cls:
        for name, field in fields.items():
            if field.default is attrs.NOTHING and name not in values:
                raise options.error(f"{entry.name!r} needs the option {name!r} in its own entry")
    try:
        if entry.item is cls:
            return attrs.evolve(entry, item=cls(**values))
        return attrs.evolve(entry, item=attrs.evolve(entry.item, **values)) if values else entry
    except Exception as error:
        cause = error.args[0] if error.args else type(error).__name__
        raise options.error(f"bad options for {entry.name!r} from {entry.owner}: {cause}") from None


def _typed(cls: type, name: str, part: Part) -> Any:
    import pydantic

    value = part.plain()
    try:
        annotation = typing.get_type_hints(cls).get(name, Any)
        settings = pydantic.ConfigDict(arbitrary_types_allowed=True)
        adapter = pydantic.TypeAdapter(tuple[annotation], config=settings)  # type: ignore[valid-type]
    except Exception as error:
        raise part.error(f"the type of {cls.__name__}.{name} cannot be read: {error}") from None
    try:
        (typed,) = adapter.validate_python((value,))
    except pydantic.ValidationError as error:
        raise part.error(
            f"option {name!r} cannot be {value!r}: {error.errors()[0]['msg']}"
        ) from None
    if isinstance(value, bool) and not isinstance(typed, bool):
        raise part.error(f"option {name!r} cannot be {value!r}: it is a number")
    return typed


def _positions(entries: list[Entry], part: Part) -> list[int]:
    name = part.text("a pass")
    called = [k for k, entry in enumerate(entries) if entry.is_called(name)]
    found = [k for k in called if not isinstance(entries[k], _Removed)] or called
    if len(choices := dict.fromkeys(repr(entries[k].qualified) for k in found)) > 1:
        raise part.error(f"more than one pass is named {name!r}. Write {' or '.join(choices)}.")
    if found:
        return found
    hint = near_match(name, (entry.name for entry in _kept(entries)))
    raise part.error(f"no pass named {name!r} in this pipeline. {hint}")


def _remove(passes: list[Entry], schedulers: list[Entry], part: Part) -> None:
    """A name means a scheduler only if no pass has it."""
    name = part.text("a pass")
    holders = [group for group in (passes, schedulers) if any(e.is_called(name) for e in group)]
    keepers = [group for group in holders if any(e.is_called(name) for e in _kept(group))]
    entries = (keepers or holders or [passes])[0]
    for position in _positions(entries, part):
        entries[position] = _Removed(**attrs.asdict(entries[position], recurse=False))


def _insert(passes: list[Entry], part: Part) -> None:
    fields = part.fields("an insertion")
    entry = _entry("pass", part, ("after", "before"))
    if ("after" in fields) == ("before" in fields):
        raise part.error("an insertion needs either 'after' or 'before'")
    if "after" in fields:
        passes.insert(_positions(passes, fields["after"])[-1] + 1, entry)
    else:
        passes.insert(_positions(passes, fields["before"])[0], entry)
