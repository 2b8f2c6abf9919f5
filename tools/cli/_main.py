"""The command group. A `TreadleError`, or a refusal by the system, prints as a message alone."""

from typing import Any

import click

from treadle import __version__
from treadle._errors import TreadleError
from treadle.cli._bench import bench
from treadle.cli._doctor import doctor
from treadle.cli._explain import explain
from treadle.cli._export import export
from treadle.cli._inventory import cache, plugins
from treadle.cli._new_plugin import new_plugin
from treadle.cli._opt import opt
from treadle.cli._plugin_commands import PluginCommands
from treadle.cli._run import run
from treadle.cli._tune import tune
from treadle.cli._verify import verify
from treadle.pipeline._registry import registry
from treadle.runtime._shortage import host_shortage


class _Commands(click.Group):
    """The built-in commands are found first, so no plugin's can replace or break one."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        added = PluginCommands.load()
        return sorted([*self.commands, *(added.spelling(e, self.commands) for e in added.entries)])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands.get(cmd_name) or PluginCommands.load().find(cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.UsageError as error:
            if not (broken := registry().broken | PluginCommands.load().broken):
                raise
            causes = "".join(f"\nPlugin {name} failed: {why}" for name, why in broken.items())
            raise click.UsageError(error.format_message() + causes, ctx) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TreadleError as error:
            message = str(error)
        except MemoryError as error:
            message = str(host_shortage(error))
        except BrokenPipeError:  # click ends quietly, as `treadle plugins | head` expects
            raise
        except OSError as error:
            message = ": ".join(map(str, filter(None, [error.filename, error.strerror or error])))
        click.echo(f"error: {message}", err=True)
        raise click.exceptions.Exit(1)


@click.group(
    cls=_Commands,
    commands=[run, bench, explain, verify, tune, opt, export, plugins, new_plugin, cache, doctor],
)
@click.version_option(__version__, prog_name="treadle")
def main() -> None:
    """Compile NumPy functions and ONNX models into fused kernels."""
