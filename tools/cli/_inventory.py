"""`treadle plugins` and `treadle cache`."""

import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any

import attrs
import click

from treadle._errors import TreadleError
from treadle.cli._plugin_commands import PluginCommands
from treadle.pipeline._config import BUILT_IN
from treadle.pipeline._extensions import level_of, neighbours
from treadle.pipeline._registry import Entry, registry
from treadle.runtime._cache import LIMIT_BYTES, cache_directory, entries, evict

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _summary(item: object) -> str:
    """The first line of its own docstring. That of a base class would describe something else."""
    return inspect.cleandoc(item.__doc__ or "").split("\n")[0]


def _describe(kind: str, entry: Entry) -> dict[str, Any]:
    found: dict[str, Any] = {"name": entry.name, "owner": entry.owner}
    if kind != "converter":
        found["summary"] = _summary(entry.item)
    if kind == "pass":
        found["level"] = level_of(entry.item)
        found |= {side: neighbours(entry.item, side) for side in ("after", "before")}
    if kind in ("pass", "scheduler"):
        fields = [field for field in attrs.fields(entry.item) if field.init]
        found["options"] = {field.alias: _option(field) for field in fields}
    return found


def _describe_command(added: PluginCommands, entry: Entry) -> dict[str, Any]:
    built_in = getattr(click.get_current_context().find_root().command, "commands", ())
    name, summary = added.spelling(entry, built_in), entry.item.get_short_help_str(limit=80)
    return {"name": name, "owner": entry.owner, "summary": summary}


def _option(field: "attrs.Attribute[Any]") -> dict[str, Any]:
    type_ = field.type if isinstance(field.type, str) else inspect.formatannotation(field.type)
    described: dict[str, Any] = {"type": "Any" if field.type is None else type_}
    if field.default is not attrs.NOTHING:
        described["default"] = ... if hasattr(field.default, "factory") else field.default
    return described


def _details(found: dict[str, Any]) -> Iterator[str]:
    for name, option in found.get("options", {}).items():
        default = f" = {option['default']!r}" if "default" in option else " (required)"
        yield f"option {name}: {option['type']}{default}".replace("= Ellipsis", "= ...")
    for side in ("after", "before"):
        if names := found.get(side):
            yield f"runs {side} {', '.join(names)}"


@click.command()
@json_flag
def plugins(as_json: bool) -> None:
    """List what the installed plugins offer, and any that failed to load."""
    offers = {
        kind: [_describe(kind, e) for e in found] for kind, found in registry().entries.items()
    }
    added = PluginCommands.load()
    offers["command"] = [_describe_command(added, entry) for entry in added.entries]
    broken = registry().broken | added.broken
    if as_json:
        listing = {**offers, "pipeline": list(BUILT_IN), "broken": broken}
        click.echo(json.dumps(listing, indent=2, default=repr))
        return
    converters = sorted(
        offers.pop("converter"), key=lambda found: (found["name"].split(":")[0], found["owner"])
    )
    width = max(len(found["owner"]) for listed in offers.values() for found in listed)
    for kind, listed in offers.items():
        if listed:
            click.secho("passes" if kind == "pass" else f"{kind}s", bold=True)
        for found in listed:
            level = f"({found['level']}) " if "level" in found else ""
            click.echo(f"  {found['name']:<18} {found['owner']:<{width}} {level}{found['summary']}")
            for detail in _details(found):
                click.echo(f"  {'':<18} {'':<{width}}   {detail}")
    for (front_end, owner), group in itertools.groupby(
        converters, lambda f: (f["name"].split(":")[0], f["owner"])
    ):
        click.secho(f"{front_end} ops from {owner}", bold=True)
        names = " ".join(sorted(found["name"].partition(":")[2] for found in group))
        click.echo(click.wrap_text(names, 100, "  ", "  "))
    click.echo(f"{click.style('pipelines', bold=True)}\n  {' '.join(BUILT_IN)}")
    for plugin, reason in broken.items():
        click.secho(f"broken: {plugin}: {reason}", fg="red")


@click.command()
@click.argument("action", type=click.Choice(["info", "clear"]), default="info")
@json_flag
def cache(action: str, as_json: bool) -> None:
    """Show the disk cache, or clear it. Files that Treadle did not write are left alone."""
    folder = cache_directory()
    try:
        removed = evict(0) if action == "clear" else 0
        sizes = [size for _, size, _ in entries()]
    except OSError as error:
        raise TreadleError(f"cannot use the cache in {folder}: {error.strerror}") from None
    if as_json:
        state = {
            "path": str(folder),
            "entries": len(sizes),
            "bytes": sum(sizes),
            "limit": LIMIT_BYTES,
        }
        click.echo(json.dumps({**state, "removed": removed}))
    elif action == "clear":
        click.echo(f"removed {removed} entries from {folder}")
    else:
        click.echo(
            f"{folder}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {LIMIT_BYTES >> 20} MiB"
        )
