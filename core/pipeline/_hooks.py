"""The hooks of the `treadle` entry-point group. Each returns what the plugin offers."""

from collections.abc import Iterable
from typing import Any

import pluggy

from treadle.ir import Node
from treadle.pipeline._extensions import Hasher, Pass, Scheduler
from treadle.pipeline._importing import Converter, Importer

API_VERSION = 1
GROUP = "treadle"

hook = pluggy.HookimplMarker(GROUP)
"""The decorator for a plugin's hooks."""
_specification = pluggy.HookspecMarker(GROUP)


@_specification
def treadle_passes() -> Iterable[type[Pass]]:
    """Pass classes. One runs only where a pipeline names it."""
    return ()


@_specification
def treadle_schedulers() -> Iterable[type[Scheduler]]:
    """Scheduler classes. One runs only where a pipeline names it."""
    return ()


@_specification
def treadle_backends() -> Iterable[Any]:
    """Instances of `treadle.runtime.Backend`. Making one must not load a driver."""
    return ()


@_specification
def treadle_ops() -> Iterable[type[Node]]:
    """Composite ops."""
    return ()


@_specification
def treadle_importers() -> Iterable[Importer]:
    """Readers of model formats."""
    return ()


@_specification
def treadle_converters() -> Iterable[Converter]:
    """The ops that a front end understands."""
    return ()


@_specification
def treadle_hashers() -> Iterable[Hasher]:
    """Implementations of the hash contract. Programs are keyed by `treadle/structural` alone."""
    return ()


@_specification
def treadle_commands() -> Iterable[Any]:
    """Click commands, which become `treadle NAME`. Only the command line calls this hook, so a
    plugin can import click inside it."""
    return ()
