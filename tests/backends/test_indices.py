"""An index out of range in the data is an error, from NumPy code and from ONNX."""

import numpy as np
import pytest
from encoder import Builder
from strays import assert_strays_refused, check_empty_axis, check_indexing
from targets import Target, normal

import treadle
from treadle import InputError

BACKENDS = ["reference", pytest.param("cpu", marks=pytest.mark.slow)]


def test_the_reference_refuses_every_stray_index():
    check_indexing(Target("reference"))
    check_empty_axis(Target("reference"))


@pytest.mark.slow
def test_every_stray_index_is_refused(device):
    check_indexing(device)
    check_empty_axis(device)


@pytest.mark.parametrize(
    "statement",
    [
        "x[i]",
        "x[i] = 1",
        "x[i[0]] = 1",
        "x[i, i] = 1",
        "np.add.at(x, i, 1)",
        "np.take(x[:, :0], i, 0)",
        "np.put_along_axis(x, i[:, None], 1, 0)",
    ],
)
def test_no_index_fits_an_empty_axis_even_if_the_result_is_empty(statement):
    exec(f"def function(x, i):\n    {statement}\n    return x", names := {"np": np})
    arguments = np.ones((0, 3)), np.array([0])
    with pytest.raises(IndexError):
        names["function"](*arguments)
    with pytest.raises(InputError, match="out of range for an axis of length 0"):
        treadle.jit(names["function"])(*arguments)


@pytest.mark.parametrize("backend", BACKENDS)
def test_onnx_refuses_every_stray_index(backend):
    b, feeds = Builder(18), {}
    x = b.input("x", [5, 5])

    def indices(shape, dtype=np.int64):
        feeds[name := f"i{len(feeds)}"] = np.full(shape, -5, dtype)
        return b.input(name, shape, dtype)

    outputs = [
        b.Gather(x, indices([3], np.int32), axis=1),
        b.Gather(x, indices([])),
        b.GatherElements(x, indices([2, 5])),
        b.GatherND(x, indices([3, 2])),
        b.GatherND(x, indices([5, 1]), batch_dims=1),
        b.ScatterElements(x, indices([2, 5], np.int32), normal(2, 5), reduction="max"),
        b.ScatterND(x, indices([1, 2]), normal(1)),
    ]
    model = treadle.load(b.model(*outputs), backend=backend)

    def run(given):
        return model.run({"x": normal(5, 5), **dict(zip(feeds, given, strict=True))})

    assert_strays_refused(run, list(feeds.values()), 5)
    np.testing.assert_array_equal(run(feeds.values())[outputs[1]], normal(5, 5)[0])


@pytest.mark.parametrize("label", [-1, 5])
def test_an_onnx_label_does_not_count_from_the_end(label):
    b = Builder(18)
    loss = b.SoftmaxCrossEntropyLoss(normal(1, 5), b.input("label", [1], np.int64))
    with pytest.raises(InputError, match=r"label of a loss is out of range.* 0 to 4"):
        treadle.load(b.model(loss), backend="reference").run({"label": np.array([label])})
