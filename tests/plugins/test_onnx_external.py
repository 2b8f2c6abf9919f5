"""External data comes from the model's folder and from nowhere else."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from encoder import Builder

import treadle
from treadle import ModelError
from treadle.plugins.onnx._reading._tensors import TensorReader

WEIGHTS = np.arange(6, dtype=np.float32)


def external(name, element, shape, **entries):
    tensor = onnx.TensorProto(name=name, data_type=element, dims=shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def save(path, place="initializer", **entries):
    """A model whose output is the tensor."""
    b, tensor = Builder(18), external("w", onnx.TensorProto.FLOAT, [6], **entries)
    if place == "initializer":
        b.initializers.append(tensor)
    elif place == "constant":
        b.Constant(value=tensor, output="w")
    else:
        result = onnx.helper.make_empty_tensor_value_info("w")
        branch = onnx.helper.make_graph([], "branch", [], [result], [tensor])
        b.If(np.array(True), then_branch=branch, else_branch=branch, output="chosen")
    model = b.model(b.Neg("chosen" if place == "branch" else "w", output="y"))
    return write(path, model.SerializeToString())


def write(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(WEIGHTS.tobytes() if content is None else content)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def assert_loads(path):
    np.testing.assert_array_equal(treadle.load(path, backend="reference").run({})["y"], -WEIGHTS)


def assert_refused(path, message="outside its folder"):
    with pytest.raises(ModelError, match=message):
        treadle.load(path, backend="reference")


@pytest.fixture
def folder(tmp_path):
    """The model's folder, with data of the right size in it and beside it."""
    for name in ("private", "model-2/private", "model/data", "model/inner/data"):
        write(tmp_path / name)
    link(tmp_path / "model/to-file", tmp_path / "private")
    link(tmp_path / "model/to-link", tmp_path / "model/to-file")
    link(tmp_path / "model/to-folder", tmp_path)
    link(tmp_path / "model/to-data", tmp_path / "model/inner/data")
    return tmp_path / "model"


@pytest.mark.parametrize("location", ["data", "./inner/data", "inner/../data", "to-data"])
def test_data_may_lie_in_the_folder_or_below(folder, tmp_path, location):
    assert_loads(save(folder / "m.onnx", location=location))
    assert_loads(link(tmp_path / "alias", folder) / "m.onnx")


@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
def test_no_location_leads_out_of_the_folder(folder, tmp_path, place):
    assert_loads(save(folder / "m.onnx", place, location="data"))
    for location in (
        *("../private", "inner/../../private", "../model-2/private", "../absent"),
        *(tmp_path / "private", f"/{tmp_path}/private", folder / "data"),
        *("to-file", "to-link", "to-folder/private"),
    ):
        assert_refused(save(folder / "m.onnx", place, location=location))


def test_neither_the_working_folder_nor_a_basepath_is_searched(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = save(folder / "m.onnx", location="private", basepath=tmp_path)
    assert_refused(path, "which is missing")
    with pytest.raises(treadle.UnsupportedError, match="load the model by its path"):
        treadle.load(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize("location", ["inner", "pipe", "loop", "da\0ta", "x" * 5000], ids=len)
def test_what_is_no_file_is_refused_at_once(folder, location):
    os.mkfifo(folder / "pipe")
    link(folder / "loop", folder / "loop")
    assert_refused(save(folder / "m.onnx", location=location), "m.onnx|cannot read")


def test_the_bytes_must_lie_in_the_file_and_fit_the_tensor(folder):
    write(folder / "data", b"abc" + WEIGHTS.tobytes())
    assert_loads(save(folder / "m.onnx", location="data", offset=3))
    for entries in (
        *({"offset": offset} for offset in (4, -1, -24, 2**63, 2**64 + 3, "three", "")),
        *({"length": length} for length in (0, 20, 27, -24, 2**62, "24.0")),
    ):
        assert_refused(save(folder / "m.onnx", location="data", **entries), "cut short|damaged")


@pytest.mark.parametrize("entries", [{}, {"length": 2}])
def test_a_packed_tensor_takes_only_its_own_bytes(folder, entries):
    write(folder / "data", bytes([0x21, 0x03, 0x77, 0x77]))
    with TensorReader(folder / "m.onnx") as read:
        array = read(external("w", onnx.TensorProto.UINT4, [3], location="data", **entries))
    np.testing.assert_array_equal(array, np.array([1, 2, 3], ml_dtypes.uint4))


@pytest.mark.parametrize("shared", [(), ("model",), ("data",), ("model", "data")], ids=str)
def test_a_download_cache_of_links_loads(tmp_path, shared):
    """As Hugging Face lays it out. A large file may lie in a store that repositories share."""
    repository = tmp_path / "hub/models--a--b"
    snapshot = repository / "snapshots/1/onnx"
    for name, make in (("model", lambda path: save(path, location="data")), ("data", write)):
        blob = repository / "blobs" / name
        if name in shared:
            link(blob, make(tmp_path / "hub/blobs" / name[:2] / name))
        else:
            make(blob)
        link(snapshot / name, blob)
    assert_loads(snapshot / "model")

    for outside in ("private", "hub/token", "hub/models--c--d/blobs/data"):
        for last in (repository / "blobs/data", snapshot / "data"):
            last.unlink()
            link(last, write(tmp_path / outside))
            assert_refused(snapshot / "model")
        (snapshot / "data").unlink()
        link(snapshot / "data", repository / "blobs/data")
