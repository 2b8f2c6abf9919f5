"""What tuning has found for a device, and the candidate that a stored winner stands for."""

import functools
import itertools
import json
import warnings
from collections.abc import Iterator
from typing import Any, TypeAlias

import attrs

from treadle._errors import IRError
from treadle.ir import Graph, Traits, parse_graph
from treadle.pipeline._extensions import Candidate, Choice
from treadle.pipeline._registry import Entry, digest
from treadle.schedule import Group, Schedule, Step

Identity: TypeAlias = dict[str, Any]
"""What a candidate is, as JSON: its `scheduler`, and its `parameters`, `steps` or `kernels`."""

MOST_OFFERS = 1000  # of one scheduler for one group, since a generator need not end


def offers(entry: Entry, group: Group, traits: Traits) -> Iterator[tuple[Identity, Candidate]]:
    for candidate in itertools.islice(entry.item.candidates(group, traits), MOST_OFFERS):
        form: dict[str, Any]
        if isinstance(candidate, Choice):
            form = {"parameters": dict(candidate.parameters)}
        elif isinstance(candidate, Schedule):
            form = {"steps": [_plain(step) for step in candidate.steps]}
        else:
            candidate = tuple(candidate)
            buffers = [*group.sources.values(), *group.results.values()]
            form = {"kernels": digest((buffers, candidate))}
        yield {"scheduler": entry.qualified, **form}, candidate


def _plain(step: Step) -> Any:
    """Defaults are left out, so that a step that gains a field is still the same step."""
    given = attrs.asdict(step, recurse=False, filter=lambda field, value: value != field.default)
    return json.loads(json.dumps({"step": step._kind, **given}, default=lambda found: found.name))


def describe(identity: Identity) -> str:
    name = identity["scheduler"].removeprefix("treadle/")
    if "parameters" in identity:
        return " ".join([name, *(f"{k}={v}" for k, v in identity["parameters"].items())])
    if "steps" in identity:
        return f"{name}, schedule {digest(json.dumps(identity['steps'], sort_keys=True))[:8]}"
    return f"{name}, kernels {identity['kernels'][:8]}"


def group_hash(graph: Graph) -> str:
    return digest(attrs.evolve(graph, sizes=()))


def signature(graph: Graph) -> str:
    """The group's types. It is stored, so its form must stay."""
    return " -> ".join(
        " ".join(
            f"{v.dtype.value}[{','.join(str(e) if isinstance(e, int) else '?' for e in v.shape)}]"
            for v in values
        )
        for values in (graph.inputs, graph.outputs)
    )


@attrs.frozen
class Winner:
    """The best candidate for a group on a device, or None if that is the first guess."""

    device: str
    group: str
    """The structural hash. A release may hash differently, and then `graph` tells."""
    types: str
    replaces: str
    """The scheduler whose first guess it was measured against."""
    candidate: Identity | None
    speedup: float
    graph: str

    def is_for(self, device: str, hashed: str, types: str) -> bool:
        return (self.device, self.types) == (device, types) and (
            self.group == hashed or _rehashed(self.graph) == hashed
        )


@functools.lru_cache(1024)
def _rehashed(text: str) -> str | None:
    try:
        return group_hash(parse_graph(text))
    except IRError:  # it has the op of a plugin that is not installed, so it is no group of ours
        return None


def device_title(hardware: str, traits: Traits) -> str:
    """How a tuning file names a device. It is stored, so its form must stay."""
    return f"{hardware}; {traits.device_class.value} schedules, {traits.vector_bytes}-byte vectors"


@attrs.frozen(eq=False)
class Tuning:
    """The winners of the file `origin`, as they were when it was read."""

    origin: str
    hardware: str
    winners: tuple[Winner, ...]
    strict: bool = False
    """Whether a winner that does not apply is an error, as in its trial, and not a warning."""
    named: bool = False
    """Whether the user chose the file, and so expects it to do something."""

    def warn_if_foreign(self, traits: Traits) -> None:
        device, found = device_title(self.hardware, traits), {w.device for w in self.winners}
        if self.named and found and device not in found:
            warnings.warn(
                f"{self.origin} has no winner for {device!r}, only for"
                f" {' and '.join(map(repr, sorted(found)))}. The first guesses are used.",
                stacklevel=1,
            )

    def of(self, graph: Graph, traits: Traits) -> list[Winner]:
        """A group's winners: one for each scheduler that has had the first guess."""
        key = device_title(self.hardware, traits), group_hash(graph), signature(graph)
        return [winner for winner in self.winners if winner.is_for(*key)]

    def choices(self, traits: Traits) -> list[str]:
        """All that can change the code for this device."""
        device = device_title(self.hardware, traits)
        return sorted(
            json.dumps([w.group, w.types, w.replaces, w.candidate, w.graph], sort_keys=True)
            for w in self.winners
            if w.device == device and w.candidate
        )
