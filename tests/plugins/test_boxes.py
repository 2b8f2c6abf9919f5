"""Joins, rolls, padding and short rows under CPU schedules, which cut them into boxes."""

import numpy as np
import pytest
from targets import normal

import treadle
from treadle.ir import CheckIndex, accesses, statements

pytestmark = pytest.mark.backend("cpu")

MOVES = {
    "join": lambda x: np.concatenate([x[..., :2], -x, x[..., 1:2]], -1),
    "roll": lambda x: np.roll(x, (2, -1), (0, -1)),
    "constant": lambda x: np.pad(x, (2, 1), constant_values=7),
    "edge": lambda x: np.pad(x, (0, 3), "edge"),
    "reflect": lambda x: np.pad(x, 2, "reflect"),
    "wrap": lambda x: np.pad(x, (5, 1), "wrap"),
    "tile": lambda x: np.tile(x, (2, 3)),
    "repeat": lambda x: np.repeat(x, 3, -1),
    "resize": lambda x: np.resize(x, 50_001),
    "stack": lambda x: np.stack([x, x[::-1], x * 2], -1),
    "broadcast": lambda x: x * x[:, :1] - x[0],
    "transpose": lambda x: x.T + 1,
    "delete": lambda x: np.delete(x, [1, -1], -1),
    "insert": lambda x: np.insert(x, [-1, 1, 1], [4, 5, 6], -1),
}


def check(names, x, **options):
    def moves(x):
        return [MOVES[name](x) for name in names]

    for found, expected in zip(
        treadle.jit(moves, backend="cpu", **options)(x), moves(x), strict=True
    ):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.slow
def test_ragged_boxes_cover_the_result():
    check(["join", "roll", "reflect"], normal(131, 139))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "dynamic"),
    [((6007, 3), np.int64, False), ((70, 301), np.float32, True)],
)
def test_every_move_matches_numpy(shape, dtype, dynamic):
    names = ["join", "roll", "edge", "wrap", "tile", "insert"] if dynamic else MOVES
    check(names, (normal(*shape) * 20).astype(dtype), dynamic=dynamic)


@pytest.mark.parametrize("name", ["join", "wrap", "tile"])
def test_no_access_is_masked_where_rows_are_short(name):
    kernels = treadle.jit(MOVES[name], backend="cpu").lower(normal(4096, 24)).kernels
    used = [access for k in kernels for s in statements(k.ir.body) for access, _ in accesses(s)]
    masked = [access for access in used if access.mask]
    assert len(masked) < len(used) / 2


def test_a_short_row_in_place_is_not_changed_twice():
    def shift(x, row):
        x -= row

    x, row = normal(2001, 11), normal(11)
    expected = x - row
    treadle.jit(shift, backend="cpu")(x, row)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.slow
def test_a_bad_index_fails_though_a_join_drops_its_element():
    def overwrite(x, places):
        y = x[places]
        y[100:] = 0
        return y

    places = np.arange(20_000)
    places[-1] += 1
    with pytest.raises(treadle.InputError, match="out of range"):
        treadle.jit(overwrite, backend="cpu")(normal(20_000), places)


def test_a_gather_checks_each_index_once():
    def pick(x, rows, columns):
        return np.take_along_axis(x, columns, 1) + x[rows]

    compiled, x, chance = (
        treadle.jit(pick, backend="cpu"),
        normal(450, 37),
        np.random.default_rng(0),
    )
    rows, columns = chance.integers(-450, 450, 450), chance.integers(-37, 37, (450, 37))
    (kernel,) = compiled.lower(x, rows, columns).kernels
    assert sum(isinstance(s, CheckIndex) for s in statements(kernel.ir.body)) == 2
    np.testing.assert_array_equal(compiled(x, rows, columns), pick(x, rows, columns))
    columns[7, 7] = 37
    with pytest.raises(treadle.InputError, match="length 37"):
        compiled(x, rows, columns)


def test_a_constant_result_is_filled_in_each_call():
    compiled, x = treadle.jit(lambda x: np.ones_like(x), backend="cpu"), normal(70, 70)
    assert not compiled.lower(x).plan.prepare
    compiled(x)[...] = 5
    assert (compiled(x) == 1).all()


def test_very_many_slices_are_joined_by_one_host_call():
    def join(x, y):
        return np.concatenate([y, *np.array_split(x[::-1], 40, 1)[::-1], x[:, :0], y + 1], 1)

    compiled, x, y = treadle.jit(join, backend="cpu"), normal(301, 223), normal(301, 2)
    assert len(compiled.lower(x, y).plan.host_calls) == 1
    np.testing.assert_array_equal(compiled(x, y), join(x, y))


@pytest.mark.slow
def test_many_slices_of_a_symbolic_axis_are_joined_by_one_host_call():
    def join(x):
        return np.concatenate([x[start : start + 2] for start in range(0, 30, 3)])

    compiled = treadle.jit(join, backend="cpu", dynamic=True)
    assert len(compiled.lower(normal(40, 3)).plan.host_calls) == 1
    for x in (normal(40, 3), normal(7, 2), normal(0, 3)):
        np.testing.assert_array_equal(compiled(x), join(x))


def test_a_write_to_most_of_an_argument_loads_none_of_it():
    def fill(x):
        x[1:-1, 1:-1] = 1

    (kernel,) = treadle.jit(fill, backend="cpu").lower(normal(70, 90)).kernels
    assert all(writes for s in statements(kernel.ir.body) for _, writes in accesses(s))
