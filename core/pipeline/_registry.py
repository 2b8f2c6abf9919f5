"""Find the installed plugins, in a fixed order, and look up what they offer by name."""

import functools
import importlib.metadata
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import pluggy

from treadle._errors import PipelineError, TreadleError, near_match
from treadle.pipeline import _hooks
from treadle.pipeline._extensions import level_of

KINDS = {
    "pass": "treadle_passes",
    "scheduler": "treadle_schedulers",
    "backend": "treadle_backends",
    "op": "treadle_ops",
    "importer": "treadle_importers",
    "converter": "treadle_converters",
    "hasher": "treadle_hashers",
}


@attrs.frozen
class Entry:
    """Something that a plugin offers, and the distribution that it came from."""

    name: str
    owner: str
    item: Any

    @property
    def qualified(self) -> str:
        return f"{self.owner}/{self.name}"


class Registry:
    """The offers of all plugins. A broken plugin offers nothing and is listed in `broken`."""

    def __init__(self, points: Iterable[importlib.metadata.EntryPoint]) -> None:
        self.entries: dict[str, list[Entry]] = {kind: [] for kind in KINDS}
        self.broken: dict[str, str] = {}
        owned = {
            (point.dist.name if point.dist else "unknown", point.name): point for point in points
        }
        for (owner, name), point in sorted(owned.items()):
            try:
                offers = _offers(point.load(), owner)
            except Exception as error:
                self.broken[f"{owner}/{name}"] = f"{type(error).__name__}: {error}"
            else:
                for kind, entries in offers.items():
                    self.entries[kind] += entries

    def find(self, kind: str, name: str, error: type[TreadleError] = PipelineError) -> Entry:
        """The one entry called `name` or `distribution/name`."""
        entries = self.entries[kind]
        found = [entry for entry in entries if name in (entry.name, entry.qualified)]
        if len(found) == 1:
            return found[0]
        if found:
            choices = " or ".join(repr(entry.qualified) for entry in found)
            raise error(f"more than one {kind} is named {name!r}. Write {choices}.")
        known = (entry.qualified if "/" in name else entry.name for entry in entries)
        failures = "".join(f"\nPlugin {p} failed to load: {why}" for p, why in self.broken.items())
        raise error(f"no {kind} named {name!r}. {near_match(name, known)}{failures}")

    def converters(self, front_end: str) -> dict[str, Callable[..., Any]]:
        """The converters of a front end by op. A clash is an error only if the op is used."""
        table: dict[str, Callable[..., Any]] = {}
        for entry in self.entries["converter"]:
            if entry.item.front_end == front_end:
                clash = functools.partial(self._clash, entry.name)
                table[entry.item.op] = clash if entry.item.op in table else entry.item.function
        return table

    def _clash(self, name: str, *_: object, **__: object) -> None:
        owners = " and ".join(e.owner for e in self.entries["converter"] if e.name == name)
        raise PipelineError(f"{owners} both convert {name}; uninstall one of them")


def _offers(plugin: object, owner: str) -> dict[str, list[Entry]]:
    if (version := getattr(plugin, "TREADLE_API", None)) != _hooks.API_VERSION:
        raise PipelineError(f"it must declare TREADLE_API = {_hooks.API_VERSION}, not {version}")
    # Registration is not atomic, so each plugin gets a manager of its own to spoil.
    manager = pluggy.PluginManager(_hooks.GROUP)
    manager.add_hookspecs(_hooks)
    manager.register(plugin, owner)
    for caller in manager.get_hookcallers(plugin) or ():
        if not caller.has_spec():
            raise PipelineError(
                f"no hook named {caller.name!r}. {near_match(caller.name, KINDS.values())}"
            )
    offers = {
        kind: [Entry(i.name, owner, i) for items in getattr(manager.hook, hook)() for i in items]
        for kind, hook in KINDS.items()
    }
    for entry in offers["pass"]:
        level_of(entry.item)
    return offers


@functools.cache
def registry() -> Registry:
    return Registry(importlib.metadata.entry_points(group=_hooks.GROUP))


def digest(value: object) -> str:
    """The structural hash of IR, or of plain data that holds IR."""
    return str(registry().find("hasher", "treadle/structural").item.digest(value))
