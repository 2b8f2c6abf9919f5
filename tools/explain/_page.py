"""The report as one HTML page that loads nothing."""

import base64
import hashlib
import importlib.resources
import json
import string

import attrs

from treadle.explain._report import Report


def _read(*names: str) -> str:
    folder = importlib.resources.files("treadle.explain")
    return "\n".join((folder / name).read_text("utf-8") for name in names)


def page(report: Report) -> str:
    """The report goes in as JSON with no `<` in it, and the script makes only text nodes of it."""
    script = _read("elements.js", "layout.js", "page.js")
    return string.Template(_read("page.html")).substitute(
        style=_read("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        report=json.dumps(attrs.asdict(report), separators=(",", ":")).replace("<", "\\u003c"),
    )
