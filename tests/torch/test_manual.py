"""The manual's examples that need torch."""

import pytest
from manual import PAGES, blocks

EXAMPLES = [
    pytest.param(text, id=page)
    for page in PAGES
    for _, text in blocks(page)
    if text.startswith("import torch")
]


@pytest.mark.parametrize("text", EXAMPLES)
def test_the_example_runs(text):
    exec(text, {"__name__": "__main__"})
