"""Steps as versioned JSON."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from treadle._errors import ScheduleError, near_match
from treadle.schedule._intrinsic import Intrinsic
from treadle.schedule._propagate import Propagate
from treadle.schedule._steps import (
    Bind,
    ComputeAt,
    Inline,
    Merge,
    Reorder,
    RFactor,
    Split,
    StageValue,
    Step,
    Tensorize,
    Unroll,
    Vectorize,
)

_VERSION = 1
_STEPS = (
    *(Split, Merge, Reorder, Bind, Vectorize, Unroll, RFactor),
    *(ComputeAt, StageValue, Inline, Tensorize, Propagate),
)


def save_steps(steps: Sequence[Step], path: str | os.PathLike[str]) -> None:
    records = [{"step": step._kind, **attrs.asdict(step, recurse=False)} for step in steps]
    lines = ",".join(f"\n  {json.dumps(r, default=lambda found: found.name)}" for r in records)
    try:
        Path(path).write_text(f'{{"version": {_VERSION}, "steps": [{lines}\n]}}\n')
    except OSError as error:
        raise ScheduleError(f"cannot write {path}: {error.strerror}") from None


def load_steps(path: str | os.PathLike[str], intrinsics: Iterable[Intrinsic] = ()) -> list[Step]:
    """The steps of a saved schedule. It names its intrinsics; pass them in `intrinsics`."""
    try:
        document = json.loads(Path(path).read_bytes(), object_pairs_hook=_once_each)
    except OSError as error:
        raise ScheduleError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ScheduleError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or "version" not in document:
        raise ScheduleError(f"{path} is not a saved schedule: it has no version")
    if document["version"] != _VERSION:
        raise ScheduleError(
            f"{path} has version {document['version']!r}; this release reads version {_VERSION}"
        )
    if document.keys() != {"version", "steps"} or not isinstance(document["steps"], list):
        raise ScheduleError(f"{path} must hold just 'version' and a list of 'steps'")
    known, steps = {intrinsic.name: intrinsic for intrinsic in intrinsics}, []
    for number, record in enumerate(document["steps"], 1):
        try:
            steps.append(_step(record, known))
        except ScheduleError as error:
            raise ScheduleError(f"{path}: step {number}: {error}") from None
    return steps


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) != len(pairs):
        raise ValueError("a key is repeated")
    return record


def _step(record: Any, intrinsics: dict[str, Intrinsic]) -> Step:
    if not isinstance(record, dict):
        raise ScheduleError("it must be an object")
    classes: dict[str, Any] = {cls._kind: cls for cls in _STEPS}
    if (kind := str(record.pop("step", ""))) not in classes:
        raise ScheduleError(f"no step is named {kind!r}. {near_match(kind, classes)}")
    fields = attrs.fields_dict(classes[kind])
    for name in record.keys() - fields.keys():
        raise ScheduleError(f"{kind} has no field {name!r}. {near_match(name, fields)}")
    for name, field in fields.items():
        if name not in record and field.default is attrs.NOTHING:
            raise ScheduleError(f"{kind} lacks its {name!r}")
    if "intrinsic" in record:
        if (name := str(record["intrinsic"])) not in intrinsics:
            raise ScheduleError(f"it needs the intrinsic {name!r}; pass that in 'intrinsics'")
        record["intrinsic"] = intrinsics[name]
    step: Step = classes[kind](**record)
    return step
