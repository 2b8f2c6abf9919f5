"""The functions of examples/everyday.py compile unchanged, and give NumPy's results."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import treadle

SOURCE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "everyday.py"))


@pytest.mark.parametrize("example", SOURCE["EXAMPLES"], ids=lambda example: example.__name__)
def test_an_example_matches_numpy(example):
    arguments = SOURCE["arguments"](example, scale=0.037)
    got = treadle.jit(example)(*arguments)
    np.testing.assert_allclose(got, example(*arguments), rtol=1e-12, atol=1e-12, strict=True)
