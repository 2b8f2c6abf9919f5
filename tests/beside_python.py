"""Run a function with and without `jit`, and require the same result or the same error."""

import textwrap
import types

import numpy as np
import pytest

import treadle


def jit(function, **options):
    return treadle.jit(function, **{"backend": "reference", "pipeline": "minimal", **options})


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif np.asarray(expected).dtype.kind == "f":
        tolerance = 8 * np.finfo(np.asarray(expected).dtype).eps
        np.testing.assert_allclose(got, expected, rtol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


class Compared:
    """A compiled function that checks each call against Python, and counts its traces."""

    def __init__(self, function, same=assert_same, **options):
        self.function, self.compiled, self.traces = function, jit(function, **options), 0
        self._same, trace = same, self.compiled._trace

        def counting(*args, **kwargs):
            self.traces += 1
            return trace(*args, **kwargs)

        self.compiled._trace = counting

    def __call__(self, *args):
        try:
            expected = self.function(*args)
        except Exception as error:
            expected = error
        if not isinstance(expected, Exception):
            self._same(self.compiled(*args), expected)
            return
        with pytest.raises(type(expected)):
            self.compiled(*args)


def script(source):
    """A module with these lines, as a notebook's would be."""
    module = types.ModuleType("script")
    preamble = "import collections, copy, functools, types, numpy as np\n"
    exec(preamble + textwrap.dedent(source), vars(module))
    return module
