"""Writes to arguments that the host can make cheaper: checked indices, and Fortran's order."""

import numpy as np
import pytest
from targets import normal

import treadle


def add_rows(x, rows, y):
    np.add.at(x, rows, y)


@pytest.mark.backend("cpu")
def test_rows_are_saved_only_if_an_index_is_bad(monkeypatch):
    compiled, x, y = treadle.jit(add_rows, backend="cpu"), normal(200, 3000), normal(3, 3000)
    with monkeypatch.context() as patched:
        patched.delattr("treadle.runtime._writing._forms.old_contents")
        for rows in np.int16([[199, 0, 199], [-200, 5, -1]]):
            expected = x.copy()
            add_rows(expected, rows, y)
            compiled(x, rows, y)
            np.testing.assert_array_equal(x, expected)
    for rows in np.int16([[1, 200, 2], [1, -201, 2]]):
        with pytest.raises(treadle.InputError, match="out of range"):
            compiled(x, rows, y)
        np.testing.assert_array_equal(x, expected)


@pytest.mark.backend("cpu")
def test_a_fortran_array_is_written_in_its_own_order(monkeypatch):
    def scale(x, y):
        x *= y
        return x[1] + 1

    monkeypatch.delattr("treadle.runtime._writing._forms.new_contents")
    x, y = np.asfortranarray(normal(5, 7, 3)), normal(7, 3)
    expected = x * y
    np.testing.assert_allclose(treadle.jit(scale, backend="cpu")(x, y), expected[1] + 1, 1e-5, 1e-6)
    np.testing.assert_array_equal(x, expected)
