import numpy as np
import onnx
import pytest

import treadle
from treadle.ir import DType, Graph, Input, TensorType
from treadle.testing import verify
from treadle_searchsorted import SearchSorted

TABLE = np.float32([-np.inf, -2, -0.0, 0, 1, 1, 1, 5, np.inf, np.nan, np.nan])
KEYS = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, 0.5, 7, -3] * 10).reshape(6, 15)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("backend", "pipeline"), [("cpu", "default"), ("reference:kernels", "gpu-schedules")]
)
def test_it_orders_ties_infinities_and_nan_as_numpy_does(side, backend, pipeline):
    search = treadle.jit(np.searchsorted, backend=backend, pipeline=pipeline)
    np.testing.assert_array_equal(search(TABLE, KEYS, side), np.searchsorted(TABLE, KEYS, side))


def test_the_kernel_agrees_with_the_ops_own_reference():
    inputs = tuple(Input(TensorType(DType.FLOAT32, a.shape)).output() for a in (TABLE, KEYS))
    verify(Graph(inputs, SearchSorted(*inputs, right=True).outputs), [TABLE, KEYS])


def test_one_program_serves_every_length():
    def buckets(edges, x):
        return np.searchsorted(edges, x * 2, side="right") - 1

    compiled, rng = treadle.jit(buckets, dynamic=True), np.random.default_rng(0)
    for length, count in [(1000, 129), (64, 64), (1, 3), (0, 3), (5, 0)]:
        edges, x = np.sort(rng.integers(-99, 99, length)), rng.integers(-60, 60, count)
        np.testing.assert_array_equal(compiled(edges, x), buckets(edges, x))


@pytest.mark.parametrize("key", [0.5, 1e-60, 3, np.int8(-2)])
def test_a_key_may_be_a_scalar_of_another_type(key):
    assert treadle.jit(np.searchsorted)(TABLE, key) == np.searchsorted(TABLE, key)


def test_an_onnx_model_can_use_it():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "com.example": 1]>
        search (float[11] table, float[6, 15] keys) => (int64[6, 15] places)
        { places = com.example.SearchSorted <right = 1> (table, keys) }
    """)
    places = treadle.load(model).run({"table": TABLE, "keys": KEYS})["places"]
    np.testing.assert_array_equal(places, np.searchsorted(TABLE, KEYS, "right"))


def test_bad_arguments_are_refused():
    with pytest.raises(treadle.InputError, match="cannot search"):
        treadle.jit(np.searchsorted)(KEYS, KEYS)
    with pytest.raises(treadle.InputError, match="'middle'"):
        treadle.jit(np.searchsorted)(TABLE, KEYS, "middle")
