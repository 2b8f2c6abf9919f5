"""The manual's examples run, and print what it says they do."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    "page",
    [
        "numpy.md",
        "schedules.md",
        "custom-ops.md",
        "types.md",
        "onnx.md",
        "ir-text.md",
        "testing.md",
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    assert blocks
    names = {"__name__": "__main__"}
    for language, text in blocks:
        if language == "python":
            exec(text, names)
        elif language == "json":
            assert text in [path.read_text() for path in tmp_path.glob("*.json")]
        else:
            assert text in capsys.readouterr().out
