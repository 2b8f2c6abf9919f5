"""Say whether the disk cache holds a program, and if not, how it differs from the nearest one."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import attrs

from treadle.runtime._cache import read_entry
from treadle.runtime._compiling._keys import Key, Uncacheable, recent

_Record: TypeAlias = Mapping[str, Any]
_MOST_LISTED = 4


@attrs.frozen
class Difference:
    """A part of the key: one of those that docs/explain.md lists."""

    part: str
    detail: str


@attrs.frozen
class CacheState:
    """What a call would have found, before this compile was stored."""

    status: Literal["hit", "miss", "uncacheable"]
    reason: str
    differences: tuple[Difference, ...] = ()


def cache_state(key: Key | Uncacheable) -> CacheState:
    if isinstance(key, Uncacheable):
        return CacheState("uncacheable", key.reason)
    if read_entry(key.text) is not None:
        return CacheState("hit", "the disk cache holds this program")
    now, earlier = key.record(), recent()
    if not earlier:
        return CacheState("miss", "the cache records no earlier compile")
    if any(old["key"] == now["key"] for old in earlier):
        return CacheState("miss", "it was compiled before, but its entry was evicted or damaged")
    nearest = min(earlier, key=lambda old: (old["ops"] != now["ops"], len([*_compare(old, now)])))
    return CacheState("miss", "the nearest earlier compile differs", (*_compare(nearest, now),))


def _compare(old: _Record, new: _Record) -> Iterator[Difference]:
    if old["graph"] != new["graph"]:
        yield _graph(old, new)
        if old["ops"] != new["ops"]:
            return  # it is another program, so its settings say nothing about this one
    if old["pipeline"] != new["pipeline"]:
        yield Difference("pipeline", _listed(_steps(old["steps"], new["steps"])))
    for package, digests in new["sources"].items():
        if old["sources"].get(package, digests) != digests or _differs(package, old, new):
            owner = "Treadle" if package == "treadle" else f"package {package!r}"
            yield Difference("source", f"the source of {owner} has changed")
    if old["sources"].keys() == new["sources"].keys():  # other plugins have other dependencies
        yield from _surroundings(old, new)
    if old["device"] != new["device"]:
        before, after = ({"device": r["device_name"], **r["traits"]} for r in (old, new))
        changes = [*_changes(before, after)][: 1 if before["device"] != after["device"] else None]
        yield Difference("device", "; ".join(changes) or "its dialect has changed")
    if old["weights"] and new["weights"] and old["weights"] != new["weights"]:
        yield Difference("weights", "a pass reads weights, and their values have changed")
    if old.get("tuning") != new.get("tuning"):
        yield Difference("tuning", "the stored winners for this device have changed")
    if old["numpy"] != new["numpy"]:
        yield Difference("numpy", f"NumPy was {old['numpy']}, now {new['numpy']}")


def _differs(package: str, old: _Record, new: _Record) -> bool:
    before, after = (record.get("packages", {}).get(package) for record in (old, new))
    return bool(before and after and before != after)


def _surroundings(old: _Record, new: _Record) -> Iterator[Difference]:
    before, after = old.get("packages", {}), new.get("packages", {})
    changes = [
        _dependency(name, before.get(name), after.get(name))
        for name in sorted({*before, *after}.difference(new["sources"]))
        if before.get(name) != after.get(name)
    ]
    if not changes and old.get("installed") != new.get("installed"):
        changes = ["a plugin imports by a computed name, and the installed releases have changed"]
    if changes:
        yield Difference("dependency", _listed(changes))
    before, after = old.get("variables", {}), new.get("variables", {})
    if names := [name for name in sorted({*before, *after}) if before.get(name) != after.get(name)]:
        changes = [f"{name}, which a plugin may read, has changed" for name in names]
        yield Difference("environment", _listed(changes))


def _dependency(name: str, before: list[str] | None, after: list[str] | None) -> str:
    """Each side has the release, which is None for a plain module, and a digest of the files."""
    subject = f"{name!r}, which a plugin imports,"
    if not before:
        return f"{subject} is new"
    if not after:
        return f"{name!r} is gone, or no plugin imports it now"
    if before[0] and after[0] and before[0] != after[0]:
        return f"{subject} was {before[0]}, now {after[0]}"
    return f"{subject} has changed"


def _listed(changes: list[str]) -> str:
    rest = len(changes) - _MOST_LISTED
    shown = "; ".join(changes[:_MOST_LISTED])
    return f"{shown}; and {rest} more" if rest > 0 else shown


def _graph(old: _Record, new: _Record) -> Difference:
    if old["ops"] != new["ops"]:
        return Difference("graph", "no recent compile has these ops")
    before, after = ({f"argument {k}": t for k, t in enumerate(r["arguments"])} for r in (old, new))
    if changes := [*_changes(before, after)]:
        return Difference("shapes", _listed(changes))
    return Difference("graph", "the ops are alike, but a constant, an edge or an attribute is not")


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            yield f"{name} was {old.get(name, 'absent')}, now {new.get(name, 'absent')}"


def _steps(old: list[Any], new: list[Any]) -> list[str]:
    before, after = dict(old), dict(new)
    found = [f"{name!r} was added" for name in after if name not in before]
    found += [f"{name!r} was removed" for name in before if name not in after]
    for name in (name for name in after if name in before):
        found += [f"{name}.{change}" for change in _changes(before[name], after[name])]
    return found or ["the same passes and schedulers differ in order, number or options"]
