"""Where the tuning file is, and its form: versioned JSON."""

import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
import platformdirs

from treadle._errors import ScheduleError
from treadle.pipeline._config import Pipeline
from treadle.pipeline._winners import Tuning, Winner
from treadle.runtime._device import Device

VARIABLE, NONE = "TREADLE_TUNING", "none"
_VERSION = 1
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("device", "group", "types", "replaces"), str),
    "candidate": dict | None,
    "speedup": int | float,
    "graph": list,
}
_FORMS = {"parameters": dict, "steps": list, "kernels": str}


def default_file() -> Path:
    return platformdirs.user_data_path("treadle") / "tuning.json"


def hardware(device: Device) -> str:
    """What is the same for equal devices, whatever their number on a machine."""
    return f"{device.name.partition('@')[0].partition(':')[0]}: {device.description}"


def find_tuning(pipeline: Pipeline, device: Device) -> Tuning | None:
    """The environment beats the pipeline. Only the default file may be missing."""
    named = os.environ.get(VARIABLE) or pipeline.tuning
    if named == NONE or device.runs_graphs:
        return None
    path = Path(os.path.expanduser(named)) if named else default_file()
    if not named and not os.path.exists(path):
        return None
    return Tuning(str(path), hardware(device), read_winners(path), named=bool(named))


def read_winners(path: Path) -> tuple[Winner, ...]:
    try:
        return _parse(path.read_bytes())
    except OSError as error:
        raise ScheduleError(f"cannot read the tuning file {path}: {error.strerror}") from None
    except ScheduleError as error:
        raise ScheduleError(
            f"the tuning file {path} {error}. With {VARIABLE}={NONE}, no file is read."
        ) from None


@functools.lru_cache(2)
def _parse(data: bytes) -> tuple[Winner, ...]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ScheduleError(f"is not valid JSON: {error}") from None
    if not isinstance(document, dict) or type(version := document.get("version")) is not int:
        raise ScheduleError("has no version")
    if version != _VERSION:
        raise ScheduleError(f"has version {version}, and this release reads version {_VERSION}")
    if document.keys() != {"version", "winners"} or not isinstance(document["winners"], list):
        raise ScheduleError("must hold just 'version' and a list of 'winners'")
    for number, record in enumerate(document["winners"], 1):
        if flaw := _flaw(record):
            raise ScheduleError(f"is damaged: winner {number} {flaw}")
    return tuple(Winner(**r | {"graph": "\n".join(r["graph"])}) for r in document["winners"])


def _flaw(record: Any) -> str | None:
    if not isinstance(record, dict) or record.keys() != _FIELDS.keys():
        return f"must have just the keys {', '.join(_FIELDS)}"
    for name, kind in _FIELDS.items():
        if not isinstance(record[name], kind):
            return f"has a {name!r} of the wrong type"
    if not 0 < record["speedup"] < 1e300:
        return "has a 'speedup' that is not a positive number"
    if not all(isinstance(line, str) for line in record["graph"]):
        return "has a 'graph' that is not lines of text"
    if (candidate := record["candidate"]) is not None and not (
        len(candidate) == 2
        and isinstance(candidate.get("scheduler"), str)
        and any(isinstance(candidate.get(form), kind) for form, kind in _FORMS.items())
    ):
        return f"needs a 'candidate' with a 'scheduler' and one of {', '.join(_FORMS)}"
    return None


def format_winners(winners: Iterable[Winner]) -> str:
    """In a fixed order, so that a file under version control changes little."""
    ordered = sorted(winners, key=lambda w: (w.device, w.types, w.group, w.replaces))
    records = [attrs.asdict(w) | {"graph": w.graph.split("\n")} for w in ordered]
    return json.dumps({"version": _VERSION, "winners": records}, indent=2) + "\n"
