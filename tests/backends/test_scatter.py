import numpy as np
import pytest
from encoder import Builder
from targets import normal

import treadle
from treadle import InputError, IRError, ops
from treadle.ir import DType, Input, Scatter, TensorType

UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def places(extent, *shape):
    return np.random.default_rng(shape).integers(-extent, extent, shape)


def load(target, op, feeds, dynamic=False, **attributes):
    b = Builder(18)
    names = [b.input(name, [None] * array.ndim, array.dtype) for name, array in feeds.items()]
    model = b.model(getattr(b, op)(*names, **attributes))
    return treadle.load(model, dynamic=dynamic, **target.options())


def in_order(base, at, updates, reduction):
    result = base.copy()
    if reduction in UFUNCS:
        UFUNCS[reduction].at(result, at, updates)
    else:
        at = np.broadcast_arrays(*at)
        for point in np.ndindex(at[0].shape):
            result[tuple(index[point] for index in at)] = updates[point]
    return result


def check(target, model, feeds, *expected):
    if target.runs:
        for got, want in zip(model.run(feeds).values(), expected, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert all(kernel.binary.startswith(b"\x7fELF") for kernel in model.lower(feeds).kernels)


@pytest.mark.parametrize(
    ("reduction", "rest", "dtype"),
    [
        ("none", (), np.float32),
        ("add", (1100,), np.float32),
        pytest.param("mul", (3, 7), np.int8, marks=pytest.mark.slow),
        pytest.param("min", (33,), np.float32, marks=pytest.mark.slow),
    ],
)
def test_repeated_points_are_updated_in_order(target, reduction, rest, dtype):
    x, new = ((9 * normal(*lead, *rest)).astype(dtype) for lead in ((3, 4), (2, 15)))
    feeds = {"x": x, "at": np.stack([places(3, 2, 15), places(4, 2, 15)], -1), "new": new}
    expected = in_order(x, tuple(np.moveaxis(feeds["at"], -1, 0)), new, reduction)
    check(target, load(target, "ScatterND", feeds, reduction=reduction), feeds, expected)


@pytest.mark.parametrize(
    ("reduction", "shape"),
    [("add", (3, 9, 50)), pytest.param("none", (2, 9, 41), marks=pytest.mark.slow)],
)
def test_each_column_is_scattered_by_itself(target, reduction, shape):
    feeds = {"x": normal(3, 5, 50), "at": places(5, *shape), "new": normal(*shape)}
    first, _, last = np.indices(shape)
    expected = in_order(feeds["x"], (first, feeds["at"], last), feeds["new"], reduction)
    model = load(target, "ScatterElements", feeds, axis=1, reduction=reduction)
    check(target, model, feeds, expected)


def test_one_program_scatters_any_sizes_and_fails_on_a_bad_index(device):
    def feeds(rows, count, width):
        at = places(rows or 1, count, 1)
        return {"x": normal(rows, width), "at": at, "new": normal(count, width)}

    b = Builder(18)
    x, new = b.input("x", ["rows", "width"]), b.input("new", ["count", "width"])
    scattered = b.ScatterND(b.Neg(x), b.input("at", ["count", 1], np.int64), b.Abs(new))
    model = treadle.load(b.model(scattered), dynamic=True, **device.options())
    for given in (feeds(5, 7, 37), feeds(1, 3, 1), feeds(4, 0, 3), feeds(0, 0, 2)):
        expected = in_order(-given["x"], (given["at"][:, 0],), abs(given["new"]), "none")
        check(device, model, given, expected)
    for rows, index in ((5, 5), (5, -6), (5, 2**40), (0, 0)):
        with pytest.raises(InputError, match=f"out of range for an axis of length {rows}"):
            model.run(feeds(rows, 2, 3) | {"at": np.array([[0], [index]])})


def test_a_bad_coordinate_fails_even_if_its_offset_is_in_range(device):
    feeds = {"x": normal(3, 4), "at": np.array([[0, 5]]), "new": normal(1)}
    with pytest.raises(InputError, match="out of range for an axis of length 4"):
        load(device, "ScatterND", feeds).run(feeds)


@pytest.mark.parametrize("largest", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_top_k_is_stable_and_puts_nan_above_all(target, largest):
    x = np.round(normal(2, 150) * 3)
    x[0, [7, 140]], x[1, :147] = np.nan, -np.inf if largest else np.nan
    key = np.nan_to_num(x.astype(np.float64), nan=1e9, neginf=-1e9)
    order = np.argsort(-key if largest else key, kind="stable")[:, :5]
    b = Builder(18)
    values = b.TopK(b.input("x", x.shape), np.array([5]), largest=largest)
    b.nodes[-1].output.append("order")
    model = treadle.load(b.model(values, "order"), **target.options())
    check(target, model, {"x": x}, np.take_along_axis(x, order, 1), order)


def test_operands_that_do_not_fit_are_refused():
    x, at, new = (
        Input(TensorType(dtype, shape)).output()
        for dtype, shape in ((DType.FLOAT32, (4, 3)), (DType.INT64, (2,)), (DType.FLOAT32, (2, 5)))
    )
    with pytest.raises(IRError, match=r"cannot scatter float32\(2, 5\) into axis 0"):
        Scatter(x, at, new, 0)
    with pytest.raises(InputError, match="cannot broadcast"):
        ops.put_points(x, [at], new)
    with pytest.raises(InputError, match="must be an integer, not float32"):
        ops.put_points(x, [new], new)
    with pytest.raises(InputError, match="do not fit"):
        ops.put_along_axis(x, at, new, 0)


def test_long_slices_of_bytes_are_written_in_wide_vectors():
    def function(x, rows):
        x[rows] = 1

    x, rows = np.zeros((7, 301), np.int8), places(7, 3)
    function(expected := x.copy(), rows)
    (compiled := treadle.jit(function, backend="cpu"))(x, rows)
    np.testing.assert_array_equal(x, expected)
    assert "i8x16" in compiled.lower(x, rows).kernels[-1].source
