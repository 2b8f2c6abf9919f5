"""The command group. A `TreadleError` prints as its message alone."""

from typing import Any

import click

from treadle._errors import TreadleError
from treadle.cli._bench import bench
from treadle.cli._doctor import doctor
from treadle.cli._explain import explain
from treadle.cli._export import export
from treadle.cli._inventory import cache, plugins
from treadle.cli._new_plugin import new_plugin
from treadle.cli._opt import opt
from treadle.cli._run import run
from treadle.cli._tune import tune
from treadle.cli._verify import verify


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TreadleError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(1)


@click.group(
    cls=_Commands,
    commands=[run, bench, explain, verify, tune, opt, export, plugins, new_plugin, cache, doctor],
)
@click.version_option(package_name="treadle")
def main() -> None:
    """Compile NumPy functions and ONNX models into fused kernels."""
