"""Write the tables of docs/numpy-functions.md from the converters. `--check` only compares."""

import inspect
import sys
from pathlib import Path

from treadle.plugins.numpy import SECTIONS

DOCS = Path(__file__).resolve().parent.parent / "docs" / "numpy-functions.md"
MARK = "<!-- scripts/numpy_functions.py writes the rest of this page. -->\n"


def options(converter) -> str:
    parameters = inspect.signature(converter).parameters.values()
    return ", ".join(f"`{p.name}`" for p in parameters if p.default is not p.empty)


def table(title: str, converters: dict) -> str:
    rows: dict[str, list[str]] = {}
    for name in sorted(converters):
        if name == "linalg.outer" or not name.endswith(".outer"):
            rows.setdefault(options(converters[name]), []).append(f"`{name}`")
    lines = [f"| {', '.join(names)} | {taken} |\n" for taken, names in rows.items()]
    return f"\n## {title}\n\n| Functions | Optional arguments |\n|---|---|\n{''.join(lines)}"


def main() -> None:
    old = DOCS.read_text()
    new = old.partition(MARK)[0] + MARK + "".join(table(*item) for item in SECTIONS.items())
    if "--check" not in sys.argv:
        DOCS.write_text(new)
    elif new != old:
        sys.exit(f"{DOCS.name} is out of date. Run scripts/numpy_functions.py.")


if __name__ == "__main__":
    main()
