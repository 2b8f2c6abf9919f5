"""8-bit floats and types of fewer bits, against `ml_dtypes`."""

import ml_dtypes
import numpy as np
import pytest
from encoder import Builder
from onnx import helper

import treadle
from treadle import UnsupportedError

FLOATS = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float4_e2m1fn".split()


def run(b, results, feeds, backend="reference", **types):
    model = b.model(*results)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = types.get(output.name, 1)
    return [*treadle.load(model, backend=backend).run(feeds).values()]


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FLOATS)
def test_every_float16_is_rounded_as_in_ml_dtypes(name, backend):
    dtype = np.dtype(getattr(ml_dtypes, name))
    number, b = helper.np_dtype_to_tensor_dtype(dtype), Builder(23)
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)]
    codes = b.Cast(b.input("x", x.shape, x.dtype), to=number, saturate=0, output="codes")
    narrow, wide = run(b, [codes, b.Cast(codes, to=1)], {"x": x}, backend, codes=number)
    expected = x.astype(np.float32).astype(dtype)
    assert narrow.dtype == dtype
    np.testing.assert_array_equal(narrow.view(np.uint8), expected.view(np.uint8))
    np.testing.assert_array_equal(wide, expected.astype(np.float32))


def test_a_weight_may_be_gathered_and_dequantised_but_not_computed_with():
    table = (np.arange(200).reshape(20, 10) % 16 - 8).astype(ml_dtypes.int4)
    b, feeds = Builder(23), {"ids": np.array([3, 19])}
    rows = b.Gather(table, b.input("ids", [2], np.int64))
    (result,) = run(b, [b.DequantizeLinear(rows, np.array(0.5, np.float32))], feeds)
    np.testing.assert_array_equal(result, table[[3, 19]].astype(np.float32) / 2)
    with pytest.raises(UnsupportedError, match="int4 is not supported in the output"):
        run(b, [rows], feeds)
    with pytest.raises(UnsupportedError, match=r"Add node .* int4 is not supported"):
        run(b, [b.Add(rows, rows)], feeds)
