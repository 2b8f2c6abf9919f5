"""The parts of a program's cache key, and the record of recent ones that explains a miss."""

import json
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from treadle.ir import Constant, Graph, HostCall, Input, Iota, Map, Reduce, Scan, View, nested_nodes
from treadle.pipeline._config import UNPACKAGED
from treadle.pipeline._dependencies import Dependencies, EditedError
from treadle.pipeline._registry import digest, registry
from treadle.pipeline._runner import Runner
from treadle.pipeline._sources import source_digests
from treadle.runtime._cache import read_entry, write_entry
from treadle.runtime._device import Device

_RECENT = 100


@attrs.frozen
class Uncacheable:
    """Why no key can cover a program."""

    reason: str


@attrs.frozen
class Key:
    """What a program depends on. `sources` has the digests of each top-level package.

    `surroundings` says what the plugins import and read. It is empty if all are built in.
    """

    graph: Graph
    runner: Runner
    device: Device
    sources: dict[str, list[str]]
    parts: dict[str, str]
    dependencies: Dependencies
    surroundings: dict[str, Any]
    weights: dict[int, str] = attrs.Factory(dict)
    """The digests of the weights that passes have read, by position."""

    @property
    def text(self) -> str:
        return digest(("program", self.parts, self.sources, self.surroundings, self.weights))

    def with_weights(self, digests: Mapping[int, str]) -> "Key":
        return attrs.evolve(self, weights=dict(sorted(digests.items())))

    def record(self) -> dict[str, Any]:
        """The parts, and enough beside them to say how two keys differ."""
        pipeline, graph = self.runner.pipeline, self.graph
        # Views and constants come and go with shapes, so they do not tell programs apart.
        ops = [
            node.op.text if isinstance(node, Map) else node.name
            for node in graph.nodes
            if not isinstance(node, View | Iota | Constant)
        ]
        arguments = [v for v in graph.inputs if not (isinstance(v.node, Input) and v.node.fixed)]
        return self.parts | {
            "key": self.text,
            "sources": self.sources,
            **self.surroundings,
            "weights": digest(self.weights) if self.weights else None,
            "ops": digest(ops),
            "arguments": [str(value.type) for value in arguments],
            "steps": [[e.name, _options(e.item)] for e in pipeline.passes + pipeline.schedulers],
            "device_name": self.device.name,
            "traits": _options(self.runner.traits),
        }


def _options(item: Any) -> dict[str, str]:
    fields = attrs.asdict(item, recurse=False)
    return {name: f"{getattr(value, 'value', value)!s:.60}" for name, value in fields.items()}


def program_key(
    graph: Graph, runner: Runner, device: Device, overwritten: tuple[int, ...] = ()
) -> Key | Uncacheable:
    entries = runner.pipeline.passes + runner.pipeline.schedulers
    if loose := [entry.name for entry in entries if entry.owner == UNPACKAGED]:
        return Uncacheable(f"the pipeline holds {loose[0]!r} as an instance, not by its name")
    if runner.pipeline.compare:
        return Uncacheable("the pipeline compares values after each pass, so it must run")
    used = [entry.item for entry in entries]
    nodes = [*nested_nodes(graph)]
    reducers = [node.reducer for node in nodes if isinstance(node, Reduce | Scan)]
    modules = {type(thing).__module__ for thing in (*used, device, *nodes, *reducers)}
    for owner in {entry.owner for entry in entries} - {"treadle"}:
        modules |= registry().modules.get(owner, set())  # they may set up another's class
    sources = {}
    for package in sorted({module.partition(".")[0] for module in modules}):
        found = source_digests(m for m in modules if m.partition(".")[0] == package)
        if package == "__main__":
            return Uncacheable("it uses a class that the main script defines")
        if found is None:
            return Uncacheable(f"{package!r} has no source file, or was edited while this ran")
        sources[package] = found
    try:
        dependencies = Dependencies.of(sources.keys() - {"treadle"})
    except EditedError as error:
        return Uncacheable(f"{error.args[0]!r}, which a plugin uses, was changed while this ran")
    except OSError as error:
        return Uncacheable(f"a file that a plugin may use cannot be read: {error.filename}")
    parts = {
        "graph": digest(graph),
        "pipeline": digest(used),
        "device": digest((type(device).__qualname__, device.emit_options, runner.traits)),
        "numpy": np.__version__,
    }
    # The plan has room for a host call's results, whose types come from code that no key covers.
    if types := [node.types for node in nodes if isinstance(node, HostCall)]:
        parts["graph"] = digest((graph, types))
    if overwritten:
        parts["graph"] = digest((parts["graph"], overwritten))
    # Which winners a program meets is known only after its passes, so all of the device's count.
    if runner.tuning and (choices := runner.tuning.choices(runner.traits)):
        parts["tuning"] = digest(choices)
    return Key(graph, runner, device, sources, parts, dependencies, _surroundings(dependencies))


def _surroundings(dependencies: Dependencies) -> dict[str, Any]:
    if not dependencies.packages:
        return {}
    return {
        "packages": {name: [p.release, p.digest] for name, p in dependencies.packages.items()},
        "installed": dependencies.installed(),
        "variables": dependencies.variables(),
    }


def _ledger() -> tuple[str, list[bytes]]:
    name = digest(("recent compiles", 2))  # the number changes whenever the record's form does
    return name, (read_entry(name) or b"").splitlines()


def remember(key: Key) -> None:
    """Of two processes that do this at once, one may be forgotten. Only `explain` would notice."""
    name, lines = _ledger()
    write_entry(name, b"\n".join([json.dumps(key.record()).encode(), *lines][:_RECENT]))


def recent() -> list[dict[str, Any]]:
    """The records of the programs that were last written to the cache, newest first."""
    return [json.loads(line) for line in _ledger()[1]]
