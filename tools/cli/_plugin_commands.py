"""The commands that plugins add to `treadle`."""

from collections.abc import Callable, Collection, Iterable

import attrs
import click

from treadle._errors import PipelineError
from treadle.pipeline._registry import Entry, registry


@attrs.frozen
class PluginCommands:
    """The commands of all plugins, and for each plugin whose hook has failed, the cause."""

    entries: list[Entry]
    broken: dict[str, str]

    @classmethod
    def load(cls) -> "PluginCommands":
        found = cls([], {})
        for plugin, (owner, hook) in registry().command_hooks.items():
            try:
                found.entries.extend(found._offered(owner, hook))
            except (Exception, SystemExit) as error:
                found.broken[plugin] = f"{type(error).__name__}: {error}"
        return found

    def _offered(self, owner: str, hook: Callable[[], Iterable[object]]) -> list[Entry]:
        entries: list[Entry] = []
        for command in hook():
            if not isinstance(command, click.Command):
                raise PipelineError(
                    f"treadle_commands must give click commands, not {command!r}. Decorate the"
                    " function with @click.command()."
                )
            if not command.name or "/" in command.name or command.name.startswith("-"):
                raise PipelineError(f"a command cannot be named {command.name!r}")
            entries.append(entry := Entry(command.name, owner, command))
            if any(e.qualified == entry.qualified for e in (*self.entries, *entries[:-1])):
                raise PipelineError(f"it offers more than one command named {command.name!r}")
        return entries

    def spelling(self, entry: Entry, built_in: Collection[str]) -> str:
        """What to type for a command: `distribution/name`, if another has its name too."""
        is_shared = any(other.name == entry.name for other in self.entries if other is not entry)
        return entry.qualified if is_shared or entry.name in built_in else entry.name

    def find(self, name: str) -> click.Command | None:
        found = [entry for entry in self.entries if entry.is_called(name)]
        if len(found) > 1:
            choices = " or ".join(repr(entry.qualified) for entry in found)
            raise click.UsageError(f"More than one command is named {name!r}. Write {choices}.")
        return found[0].item if found else None
