"""A graph that is loaded from text stays inside its arrays, or fails the call."""

import numpy as np
import pytest

import treadle
from treadle import InputError
from treadle.ir import format_graph
from treadle.testing import random_graph

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def load(tmp_path):
    def from_text(text, **options):
        (path := tmp_path / "graph.tir").write_text(text)
        return treadle.load(path, **{"backend": "reference", **options})

    return from_text


def viewing(fields):
    return f"size n graph(%x: float32(n)) {{ %y = view(%x, {fields}) return %y }}"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        "axes=[i0 < n], indices=[i0 + 1]",
        "axes=[i0 < n], indices=[i0 - 1]",
        "axes=[i0 < n], indices=[i0 + 2], mask=[n - 2 - i0]",
        "axes=[i0 < 3], indices=[3*i0 % 7]",
        f"axes=[i0 < 2], indices=[{2**70}*i0]",
    ],
)
def test_a_view_that_strays_is_refused(load, fields, dynamic):
    with pytest.raises(InputError, match="reads outside axis 0 of float32"):
        load(viewing(fields), dynamic=dynamic).run({"x": X})


@pytest.mark.parametrize("index", ["i0 + 1", "5*i0 % 4 + 5*i0 % 2 - i0 % 2 + 1"])
def test_a_view_that_fits_one_size_is_checked_again_at_another(load, index):
    model = load(viewing(f"axes=[i0 < 3], indices=[{index}]"), dynamic=True)
    assert model.run({"x": X})["output_0"].tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="reads outside"):
        model.run({"x": X[:3]})


def test_a_kernel_in_a_group_is_checked_like_one_written_in_python(load):
    text = """graph(%x: float32(4)) { %y = fused(%x, body=graph(%a: float32(4)) {
      %b = kernel(%a, kernel=kernel {
        global a: float32(4)  global b: float32(4)  thread t < 4  b[t] = a[t + 1]
      }, sources=[a], results=[b])
      return %b }) return %y }"""
    with pytest.raises(InputError, match="out of range for an axis of length 4"):
        load(text).run({"x": X})


@pytest.mark.parametrize("seed", range(4))
def test_the_views_of_a_sound_graph_pass(load, seed):
    sample = random_graph(seed)
    model = load(format_graph(sample.graph))
    found = model.run({i.name: x for i, x in zip(model.inputs, sample.inputs, strict=True)})
    expected = sample.graph.evaluate(
        sample.inputs, dict(zip(sample.graph.sizes, sample.sizes, strict=True))
    )
    for got, wanted in zip(found.values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
