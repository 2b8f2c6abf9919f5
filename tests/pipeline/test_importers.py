"""A newcomer's importer works, and each likely mistake in it is told with its fix."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import treadle

SOURCE = """
import numpy as np
from treadle import ops
from treadle.ir import DType, Graph, Input, Op, TensorType
from treadle.pipeline import ImportedModel, Importer, TensorInfo, hook, weight_input

TREADLE_API = 1
W = np.float32([[1, 2], [3, 4], [5, 6]])
TYPE = TensorType(DType.FLOAT32, (3, 2))

class Dense(ImportedModel):
    def __init__(self):
        self.inputs = [TensorInfo("x", np.float32, ("batch", 3))]
        self.outputs = [TensorInfo("y", DType.FLOAT32, ("batch", 2))]
        self.weights = {"w": W}

    def build(self, inputs):
        w = weight_input("w", W)
        y = ops.matmul(inputs["x"], w)
        return {"y": y}, {"w": w}

class DenseImporter(Importer):
    name = "dense"

    def accepts(self, source):
        return source.suffix == ".dense"

    def read(self, source, converters):
        return Dense()

@hook
def treadle_importers():
    return [DenseImporter()]
"""
FEEDS = {"x": np.float32([[1, 1, 1]])}
RETURN = 'return {"y": y}, {"w": w}'


@pytest.fixture
def file(tmp_path):
    (tmp_path / "net.dense").touch()
    return tmp_path / "net.dense"


def edited(old, new):
    assert old in SOURCE
    return SOURCE.replace(old, new)


def importer(source=SOURCE):
    exec(source, names := {})
    return names["DenseImporter"]


def test_an_installed_importer_gives_a_model_that_pickles(site, file):
    site("newcomer", SOURCE)
    model = pickle.loads(pickle.dumps(treadle.load(file, backend="reference")))
    assert model.outputs[0].dtype == np.float32
    assert model.run(FEEDS)["y"].tolist() == [[9, 12]]


def test_a_weights_input_needs_no_label(file):
    source = edited('weight_input("w", W)', "Input(TYPE, True).output()")
    model = treadle.load(file, backend="reference", importer=importer(source)())
    assert model.run(FEEDS)["y"].tolist() == [[9, 12]]


@pytest.mark.parametrize(
    ("old", "new", "fix"),
    [
        ("self.inputs =", "self.input =", r"Set self.inputs to a list of TensorInfo\("),
        ("self.outputs =", "self.results =", "Set self.outputs to a list of TensorInfo"),
        ("self.weights =", "self.parameters =", "Set self.weights to a dict"),
        ('{"w": W}', "[W]", "weights must be a dict"),
        ('{"w": W}', '{"w": W.tolist()}', "weight 'w' must be a NumPy array"),
        ('[TensorInfo("x", np.float32, ("batch", 3))]', '["x"]', "TensorInfo.*holds 'x'"),
        ('[TensorInfo("x", np.float32, ("batch", 3))]', '{"x": 3}', "must be a list of Tensor"),
        ('("batch", 3)', "(-1, 3)", "a length, a name .* or None"),
        ('("batch", 3)', "3", "a length, a name .* or None"),
        ("return Dense()", "return Dense", "an instance .* not the class Dense"),
        ("return Dense()", "Dense()", "read must return .*ImportedModel, not None"),
        ("Dense(ImportedModel)", "Dense", "subclass of treadle.pipeline.ImportedModel"),
        ("def read(", "def load(", r"must define read\(self, source, converters\)"),
        ("source, converters)", "source)", r"read\(self, source, converters\)"),
        ("def build(", "def graph(", r"must define build\(self, inputs\)"),
        ("build(self, inputs)", "build(self)", r"build\(self, inputs\)"),
        (RETURN, "return y", "a pair of dicts.*as in return {'y': value}, {}"),
        (RETURN, 'return {"y": y}', "a pair of dicts"),
        (RETURN, "return [y], [w]", "a pair of dicts"),
        (RETURN, 'return Graph((inputs["x"], w), (y,))', "a pair of dicts"),
        ('{"y": y}', '{"out": y}', r"list 'y', but .* has the keys \['out'\]"),
        ('{"y": y}', '{"y": y.node}', r"Give its output\(\)"),
        ('{"y": y}', '{"y": W}', "Build it with treadle.ops"),
        ('{"w": w}', "{}", "input 'w' .* return the input of a weight in the second dict"),
        ('{"w": w}', '{"W": w}', "not in the model's weights. Did you mean 'w'"),
        ('{"w": w}', "self.weights", "not a fixed input. Make it with .*weight_input"),
        ('weight_input("w", W)', "Input(TYPE).output()", "not a fixed input.*weight_input"),
        ('weight_input("w", W)', 'weight_input("w", W[:, :1])', r"its input is float32\(3, 1\)"),
        ('inputs["x"], w)', 'inputs["X"], w)', r"no input 'X'; this call has \['x'\]"),
        ('inputs["x"], w)', 'inputs["x"], W)', r"(?s)newcomer.py:19.*weight_input"),
        ('ops.matmul(inputs["x"], w)', 'inputs["x"] @ w', r"(?s)newcomer.py:19.*treadle.ops"),
    ],
)
def test_a_mistake_names_the_importer_and_the_fix(site, file, old, new, fix):
    site("newcomer", edited(old, new))
    with pytest.raises(treadle.PipelineError, match=fix) as caught:
        treadle.load(file, backend="reference").run(FEEDS)
    assert str(caught.value).startswith("importer 'dense' from newcomer")


@pytest.mark.parametrize(
    ("old", "new", "fix"),
    [
        ('name = "dense"', "", "DenseImporter needs a class variable 'name'"),
        ("[DenseImporter()]", "[DenseImporter]", r"DenseImporter\(\), not the class"),
        ("DenseImporter(Importer)", "DenseImporter", "must derive from Importer"),
        ("def accepts(", "def accept(", r"must define accepts\(self, source\)"),
        ('.suffix == ".dense"', '.endswith(".dense")', "newcomer/dense failed: .*PosixPath"),
    ],
)
def test_an_importer_that_cannot_be_asked_is_named_by_load(site, file, old, new, fix):
    site("newcomer", edited(old, new))
    with pytest.raises(treadle.ModelError, match=fix):
        treadle.load(file)


def test_an_importer_that_is_given_is_checked_too(file):
    for given, fix in [
        (importer(), r"write DenseImporter\(\)"),
        (importer(edited('name = "dense"', ""))(), "needs a class variable 'name'"),
        ("dense", "must derive from treadle.pipeline.Importer"),
    ]:
        with pytest.raises(treadle.InputError, match=fix):
            treadle.load(file, importer=given)
    with pytest.raises(treadle.ModelError, match=r"the formats are: dense$"):
        treadle.load(Path(__file__), importer=importer()())


def test_an_importers_refusal_stays_as_it_is(file):
    source = edited("return Dense()", "raise __import__('treadle').ModelError('damaged')")
    with pytest.raises(treadle.ModelError, match=r"^damaged$"):
        treadle.load(file, importer=importer(source)())
