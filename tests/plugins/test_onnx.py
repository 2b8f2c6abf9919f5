import subprocess
import sys

import numpy as np
import onnx
import pytest
from encoder import Builder, encoder, feeds
from onnx import helper
from targets import normal

import treadle
from treadle import InputError, ModelError, UnsupportedError
from treadle.ir import Gather, format_shape


@pytest.fixture(scope="module")
def model():
    return treadle.load(encoder(1), backend="reference")


def test_shape_arithmetic_folds_to_symbolic_extents():
    graph = treadle.load(encoder(1), backend="reference", dynamic=True).lower(feeds(2, 9)).graph
    assert format_shape(graph.outputs[0].shape) == "(batch, length, 48)"
    assert sum(isinstance(node, Gather) for node in graph.nodes) == 3  # the embeddings


def test_inputs_and_outputs_are_described(model):
    first = model.inputs[0]
    assert (first.name, first.dtype, first.shape) == (
        "input_ids",
        np.int64,
        ("batch", "length"),
    )
    assert [info.name for info in model.outputs] == ["states"]


def test_outputs_come_in_order_and_can_be_chosen():
    b = Builder()
    x = b.input("x", [2])
    loaded = treadle.load(b.model(b.Neg(x, output="z"), b.Abs(x, output="a"), x))
    given = {"x": np.float32([1, -2])}
    assert {k: v.tolist() for k, v in loaded.run(given).items()} == {
        "z": [-1, 2],
        "a": [1, 2],
        "x": [1, -2],
    }
    assert list(loaded.run(given)) == ["z", "a", "x"]
    assert list(loaded.run(given, outputs=["a"])) == ["a"]
    with pytest.raises(InputError, match=r"no output 'zz'. Did you mean 'z'"):
        loaded.run(given, outputs=["zz"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_id": np.ones((1, 4), int)}, r"no input 'input_id'. Did you mean 'input_ids'\?"),
        (
            {"input_ids": None, "attention_mask": None},
            "missing inputs: 'input_ids', 'attention_mask'",
        ),
        (
            {"input_ids": np.ones((1, 4), np.int32)},
            "'input_ids' has dtype int32, but the model takes int64",
        ),
        (
            {"input_ids": np.ones(4, int)},
            r"'input_ids' has shape \(4,\), but the model takes \(batch, length\)",
        ),
        (
            {"attention_mask": np.ones((1, 5), int)},
            "'length' is 5, but that axis is 4 in input 'input_ids'",
        ),
        ({"input_ids": np.full((1, 4), 100)}, "out of range for an axis of length 100"),
        (feeds(1, 81), r"Add node .*cannot broadcast \(1, 81, 48\) with \(1, 80, 48\)"),
    ],
)
def test_bad_inputs_are_named(model, change, message):
    given = {name: array for name, array in (feeds(1, 4) | change).items() if array is not None}
    with pytest.raises(InputError, match=message):
        model.run(given)


def test_unsupported_ops_are_listed_all_at_once():
    b = Builder()
    x = b.input("x", [2, 2])
    with pytest.raises(
        UnsupportedError,
        match=r"Adam \(2 nodes\), Matmul \(1 node; did you mean 'MatMul'\?\), my.Own",
    ):
        treadle.load(b.model(b.Own(b.Matmul(b.Adam(x), b.Adam(x)), domain="my")))


def test_an_unknown_attribute_is_refused():
    b = Builder()
    with pytest.raises(UnsupportedError, match="Relu node 'n0': the attribute 'alpha'"):
        treadle.load(b.model(b.Relu(b.input("x", [2]), alpha=0.1))).run({"x": normal(2)})


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "model.onnx").touch()
    with pytest.raises(ModelError, match=r"no file .*modle.onnx. Did you mean 'model.onnx'"):
        treadle.load(tmp_path / "modle.onnx")
    with pytest.raises(ModelError, match="is a folder"):
        treadle.load(tmp_path)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: b"<html>"]
)
def test_a_damaged_file_is_named(tmp_path, damage):
    (tmp_path / "m.onnx").write_bytes(damage(encoder(1).SerializeToString()))
    with pytest.raises(ModelError, match=r"m.onnx is damaged"):
        treadle.load(tmp_path / "m.onnx")


def test_external_data_is_read_and_missed(tmp_path, model):
    onnx.save(encoder(1), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    loaded = treadle.load(tmp_path / "m.onnx", backend="reference")
    np.testing.assert_array_equal(
        loaded.run(feeds(1, 4))["states"], model.run(feeds(1, 4))["states"]
    )
    (tmp_path / "weights").unlink()
    with pytest.raises(ModelError, match="weights"):
        treadle.load(tmp_path / "m.onnx")


def test_a_git_lfs_pointer_is_told_its_fix(tmp_path):
    (tmp_path / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        treadle.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("name", "message"), [("m" * 300 + ".onnx", "cannot read"), ("m.**x", "there is no file")]
)
def test_an_impossible_path_is_a_model_error(tmp_path, name, message):
    with pytest.raises(ModelError, match=message):
        treadle.load(tmp_path / name)


def only_output(model, **given):
    (output,) = treadle.load(model, backend="reference").run(given).values()
    return output


@pytest.mark.parametrize("opset", [9, 13])
def test_clip_without_a_limit_still_clips_infinities(opset):
    b = Builder(opset)
    x = b.input("x", [3])
    model = b.model(b.Clip(x, min=0.0) if opset < 11 else b.Clip(x, 0.0))
    got = only_output(model, x=np.float32([-np.inf, np.nan, np.inf]))
    np.testing.assert_array_equal(got, [0, np.nan, np.finfo(np.float32).max])


def test_a_shape_may_come_from_a_large_constant():
    b = Builder()
    model = b.model(b.Reshape(b.input("x", [6]), b.Gather(np.arange(100), np.array([3, 2]))))
    np.testing.assert_array_equal(only_output(model, x=normal(6)), normal(6).reshape(3, 2))


@pytest.mark.parametrize("label", ["?", "-1", "None"])
def test_axes_with_a_placeholder_for_a_name_may_differ(label):
    b = Builder()
    model = b.model(b.Neg(b.input("x", [label, label])))
    np.testing.assert_array_equal(only_output(model, x=normal(2, 3)), -normal(2, 3))


def test_an_attribute_of_the_wrong_type_names_its_node():
    b = Builder()
    with pytest.raises(ModelError, match="ConstantOfShape node 'n0' is malformed"):
        only_output(b.model(b.ConstantOfShape(np.array([2]), value=1.0)))


def test_a_sparse_initializer_is_unsupported_and_not_damage():
    b = Builder()
    model = b.model(b.Neg("table"))
    model.graph.sparse_initializer.add().values.name = "table"
    with pytest.raises(UnsupportedError, match="'table' is a sparse tensor"):
        treadle.load(model)


def test_outputs_may_be_named_by_an_iterator(model):
    assert list(model.run(feeds(1, 4), outputs=iter(["states"]))) == ["states"]
    with pytest.raises(InputError, match="a list of names, not 0"):
        model.run(feeds(1, 4), outputs=0)


def test_a_masked_array_is_refused(model):
    given = feeds(1, 4) | {"input_ids": np.ma.masked_all((1, 4), int)}
    with pytest.raises(UnsupportedError, match="'input_ids' is a masked array"):
        model.run(given)


def test_a_python_number_takes_the_dtype_of_its_input():
    b = Builder()
    model = b.model(b.Mul(b.input("k", []), b.Cast(b.input("n", [], np.uint8), to=1)))
    assert only_output(model, k=0.5, n=3) == 1.5
    with pytest.raises(InputError, match=r"'n'.*300"):
        only_output(model, k=0.5, n=300)
    with pytest.raises(InputError, match="'n' has dtype float64"):
        only_output(model, k=0.5, n=2.5)


@pytest.mark.slow
def test_a_plain_model_runs_without_the_slow_imports_which_still_work_later(tmp_path):
    graph = helper.make_graph(
        [helper.make_node("Add", ["x", "w"], ["y"])],
        "sum",
        [helper.make_tensor_value_info("x", 1, [2])],
        [helper.make_tensor_value_info("y", 1, [2])],
        [helper.make_tensor("w", 1, [2], [1, 2])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
    (path := tmp_path / "sum.onnx").write_bytes(model.SerializeToString())
    script = f"""
import sys, numpy, treadle
feeds = {{"x": numpy.ones(2, "float32")}}
print(treadle.load({str(path)!r}).run(feeds)["y"], {{"onnx", "ml_dtypes"}} & set(sys.modules))
import onnx
print(treadle.load(onnx.load({str(path)!r})).run(feeds)["y"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[2. 3.] set()\n[2. 3.]\n", done.stderr
