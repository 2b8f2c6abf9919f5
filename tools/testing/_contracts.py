"""Whether what a pass or a scheduler did keeps the barrier contract and the hash contract."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs

from treadle import IRError, TreadleError
from treadle.diagnosis._case import Case
from treadle.diagnosis._results import Fault
from treadle.diagnosis._trials import with_equal_names
from treadle.ir import (
    Barrier,
    Composite,
    Graph,
    Kernel,
    Node,
    Value,
    hashed_fields,
    instantiate,
    statements,
)
from treadle.pipeline import digest
from treadle.pipeline._runner import Event, blaming, culprit_of
from treadle.runtime._compiling._compiler import Compiler
from treadle.testing._subject import Subject


def breach(subject: Subject, case: Case, compiler: Compiler) -> Fault | None:
    """Lowering runs the race checker, hashes the subject's results and sees that its inputs are
    left alone. The rest is checked here."""
    try:
        events = subject.events(case, compiler, lower=True)
        again = subject.events(
            attrs.evolve(case, graph=with_equal_names(case.graph)), compiler, lower=False
        )
        with blaming(subject.kind, subject.entry):
            digest(subject.entry.item)  # its options are part of the program key
            problem = next(_problems(subject, events, again, compiler, case), None)
    except TreadleError as error:
        if not (culprit := culprit_of(error)):
            raise
        return Fault(culprit, str(error))
    return Fault(subject.title, f"{subject.title} {problem}") if problem else None


def _problems(
    subject: Subject, events: list[Event], again: list[Event], compiler: Compiler, case: Case
) -> Iterator[str]:
    runner = compiler.runner
    for record in _new_records([subject.entry.item, *(event.after for event in events)]):
        yield from _uncounted(record)
    for event in events:
        if subject.kind == "scheduler":
            if any(isinstance(s, Barrier) for k in event.after for s in statements(k.body)):
                yield "writes a barrier. Leave them out: the 'barriers' pass inserts them"
            continue
        key = digest(event.after)
        if digest(runner.run_pass(event.entry, event.before, case.weights)) != key:
            yield "is not deterministic: it gives two results for one input"
        if digest(runner.run_pass(event.entry, _renamed(event.before), case.weights)) != key:
            yield "gives another result when its input is renamed. Names are not hashed"
    if subject.kind == "scheduler" and _outcome(again) != _outcome(events):
        yield "is not deterministic, or gives another result when the inputs are renamed"


def _outcome(events: list[Event]) -> str:
    return digest([event.after for event in events])


def _renamed(ir: Any) -> Any:
    if isinstance(ir, Graph):
        return with_equal_names(ir)
    if not isinstance(ir, Kernel):
        return ir  # a plan holds no names
    new = {buffer: attrs.evolve(buffer, label="x") for buffer in ir.parameters + ir.allocations}
    body = instantiate(ir.body, {}, new)
    parameters, allocations = (tuple(map(new.get, b)) for b in (ir.parameters, ir.allocations))
    return Kernel(parameters, allocations, ir.groups, ir.threads, body, "x")  # type: ignore[arg-type]


def _new_records(roots: list[Any]) -> Iterator[Any]:
    """The records under the roots whose classes are not those of Treadle's core."""
    seen, stack = set(), list(roots)
    while stack:
        if id(item := stack.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, tuple | list):
            stack += item
        elif attrs.has(cls := type(item)):
            stack += [getattr(item, name) for name in hashed_fields(cls)]
            if not cls.__module__.startswith(("treadle.ir.", "treadle.ops.", "treadle.schedule.")):
                yield item


def _uncounted(record: Any) -> Iterator[str]:
    """Whatever the hash leaves out must be a label, or be derived from what it covers."""
    cls = type(record)
    fields, counted = attrs.fields_dict(cls), hashed_fields(cls)
    for name in getattr(record, "__dict__", ()):
        if name not in fields and not isinstance(getattr(cls, name, 0), functools.cached_property):
            yield f"keeps {cls.__name__}.{name} outside its attrs fields, where no hash sees it"
    for name, field in fields.items():
        if field.init and name not in counted and not _is_label(record, name, field.alias or name):
            yield (
                f"leaves {cls.__name__}.{name} out of the hash, though it is no mere label, so"
                " two different programs may share compiled code"
            )


def _is_label(record: Any, name: str, alias: str) -> bool:
    if not isinstance(text := getattr(record, name), str):
        return False
    try:
        other = attrs.evolve(record, **{alias: f"{text}_"})
        return not isinstance(record, Node) or _meaning(other) == _meaning(record)
    except (IRError, LookupError, ValueError):
        return False


def _meaning(node: Node) -> str:
    outputs: tuple[Value, ...] = (*node.decompose(),) if isinstance(node, Composite) else ()
    return digest((node.types, Graph(tuple(dict.fromkeys(node.inputs)), outputs)))
