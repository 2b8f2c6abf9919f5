"""Read the README and the pages of the manual."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
_FILES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
_FILES += sorted(ROOT.glob("docs/*.md"))
PAGES = {page.name: page for page in _FILES}
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


class Block(NamedTuple):
    language: str
    text: str


def blocks(page):
    return [Block(*found) for found in _FENCED.findall(PAGES[page].read_text())]


def prose(page):
    return _FENCED.sub("", PAGES[page].read_text())
