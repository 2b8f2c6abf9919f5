"""What NumPy accepts is not blamed on the user: masked elements, repeated values, odd numbers."""

import numpy as np
import pytest

import treadle
from treadle import InputError, UnsupportedError

TABLE = np.arange(5.0) * 3


def arguments():
    """A matrix, floats, bytes, integers of which one is far out of any range, and indices."""
    m, x, u = np.arange(16.0).reshape(4, 4), np.array([1.0, 2, 3]), np.uint8([0, 2, 200])
    return m, x, u, np.array([2, -9, 1]), np.array([2, 0, 1])


def function_of(line):
    scope = {"np": np, "TABLE": TABLE}
    exec(f"def function(m, x, u, n, i):\n k, r = n >= 0, 0\n {line}\n return r", scope)
    return scope["function"]


def check(line, backend="reference", dynamic=False):
    """Compare the result, and what becomes of the arguments."""
    function, ours, theirs = function_of(line), arguments(), arguments()
    got, expected = (
        treadle.jit(function, backend=backend, dynamic=dynamic)(*ours),
        function(*theirs),
    )
    for a, b in zip((got, *ours), (expected, *theirs), strict=True):
        np.testing.assert_array_equal(a, b, strict=True, err_msg=line)


MASKED = [
    "i[k] = i[k] ** n[k]",
    "i[k] **= n[k]",
    "r = (2 ** n[k]).sum()",
    "i[n > 99] = i[n > 99] ** n[1]",
    "r = n[:0] ** -1 + n[:0] ** n[1:2]",
    "x[k] = TABLE[n[k]]",
    "x[k] = m[n[k], i[k]] + m[1, n[k]]",
    "r = m[n[k]].sum(0) + m[:, n[k]].sum(1)",
    "r = np.take(m, n[k]).sum() + m.take(n[k], axis=1).sum(1)",
    "r = TABLE[(n * 1.0)[k].astype(int)].sum()",
    "r = m.ravel()[(m * 2).astype(int)[m < 8]].sum()",
    "x[k] = np.choose(n[k], [x[k], 7, -x[k]])",
    "x[k] = np.where(n[k] > 1, np.clip(x[k], 0, 0.5), np.round(x[k] / 3, 1))",
    "r = np.power(n, n, out=np.zeros(3, int), where=k)",
    "np.power(u, [2, -1, 0], out=u, where=[True, False, True], casting='unsafe')",
    "m[n[k]] = 0",
    "m[-n[k], i[k]] = x[k]",
    "m[:, n[k]] = m[:, i[k]] * 2",
    "m[0, n[k]] += x[k]",
    "np.add.at(m[0], n[k] // 4, x[k])",
    "u[k] = [7]; m[m > 3] += np.array([7]); m[m[:, 0] > 1] = m[:1]",
]
REPEATED = [
    "np.fill_diagonal(m, [7, 8])",
    "np.fill_diagonal(m, np.arange(6).reshape(2, 3))",
    "np.fill_diagonal(m, [])",
    "np.fill_diagonal(m.reshape(8, 2), x, wrap=True)",
    "np.fill_diagonal(m.reshape(2, 2, 2, 2), x)",
    "np.fill_diagonal(m, m[0])",
    "np.fill_diagonal(m.reshape(2, 2, 2, 2), m[3])",
    "m.flat[::5] = [1, 2]",
    "m.T.flat[1:9] = x",
    "m.flat[:2] = x",
    "m.flat[[[0, 1], [2, 5]]] = x[:2, None]",
    "m.flat[m.ravel() % 3 > 0] = x",
    "m.flat[:-1] = m.ravel()[1:]",
    "m.flat[:] = m.T.flat",
    "np.putmask(m, m.ravel() > 3, x)",
]
NUMBERS = [
    "r = np.where(u > 1, u, -1)",
    "r = np.where(u > 1, 300, u) + np.where(u > 1, u, -u.shape[0])",
    "r = np.select([u > 1], [u], -1) + np.choose(i % 2, [u, 300])",
    "r = np.concatenate([u, -1], axis=None)",
    "r = np.concatenate([x.astype('f4'), 1.5], axis=None)",
    "r = np.append(u, -1)",
    "r = np.pad(u, 1, constant_values=(300, -1))",
    "r = (u < 2**70) & (n > -(2**70)) & (n != 2**64)",
    "np.add.at(u, i, n)",
    "r = np.sum(x, where=[1, 0, 1])",
    "r = np.repeat(np.roll(x, 1.0), 2.0)",
    "r = np.array_split(m, len(m) / 2)[1].reshape(-2, 2)",
    "r = np.full_like(x, x[None]) + np.squeeze(x[0], 0)",
    "r = np.tensordot(m, m, np.array([[0], [1]]))",
]
READ_ONLY_COPIES = [
    "r = np.broadcast_to(x, (2, 3)).reshape(-1); r[0] = 9",
    "r = np.broadcast_to(m.T * 2, (2, 4, 4)).reshape(-1); r[1:][0] = 9",
    "r = np.lib.stride_tricks.sliding_window_view(m, (2, 2)).reshape(9, 4); r -= 1",
]


@pytest.mark.parametrize("line", [*MASKED, *REPEATED, *NUMBERS, *READ_ONLY_COPIES])
def test_a_line_does_what_it_does_in_numpy(line):
    try:
        function_of(line)(*arguments())
    except OverflowError:
        pytest.skip("this release of NumPy refuses the number too")
    check(line)
    check(line, dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("lines", [[*MASKED[5:], MASKED[0]], REPEATED], ids=["masked", "repeated"])
def test_compiled_kernels_agree(lines):
    check("; ".join(lines), backend="cpu", dynamic=True)


def test_a_copy_of_a_read_only_view_can_be_written_in_any_layout():
    function = function_of("r = np.broadcast_to(m, (2, 4, 4)).reshape(-1); r[1] = 9")
    m, *rest = arguments()
    got = treadle.jit(function, backend="reference")(m.T, *rest)
    np.testing.assert_array_equal(got, function(m.T, *rest))


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("k = i < 9; i[k] = i[k] ** n[k]", ValueError, "negative power"),
        ("r = np.nanargmin(x * np.nan)", ValueError, "nanargmin has no answer"),
        ("r = np.average(x, weights=i - 1)", ZeroDivisionError, "sum to zero"),
        ("r = np.choose(i - 1, [1, 2])", ValueError, "index of choose .* from 0 to 1"),
        ("r = TABLE[n[n < 0]].sum()", IndexError, "out of range"),
        ("x[(n + 1)[k]] = 0", IndexError, "axis of length 3"),
        ("np.fill_diagonal(m.reshape(2, 2, 4), 1)", ValueError, "one length"),
        ("np.broadcast_to(x, (2, 3)).reshape(2, 1, 3)[0] = 1", ValueError, "read-only"),
    ],
)
def test_what_numpy_refuses_is_refused_by_its_cause(line, kind, message):
    with pytest.raises(kind):
        function_of(line)(*arguments())
    with pytest.raises(InputError, match=message) as caught:
        treadle.jit(function_of(line), backend="reference")(*arguments())
    assert kind is IndexError or isinstance(caught.value, kind)


@pytest.mark.parametrize("line", ["m.flat[1:] = m.ravel()[:-1]", "np.fill_diagonal(m, m[::-1, 0])"])
def test_values_that_a_flat_write_overtakes_are_refused(line):
    with pytest.raises(InputError, match="Pass a copy"):
        check(line)


def test_adding_floats_at_integers_is_not_blamed_on_the_user():
    with pytest.raises(UnsupportedError, match="after each step"):
        check("np.add.at(n, i, x)")
