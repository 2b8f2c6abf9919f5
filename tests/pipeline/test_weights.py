"""Passes that read weights and derive new ones, and the keys of their programs."""

import importlib
import json
import logging
import os

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from encoder import Builder
from targets import normal

import treadle
from treadle import PipelineError, UnsupportedError, ops
from treadle.cli import main
from treadle.ir import DType, Graph, HostFunction, Input, TensorType
from treadle.pipeline import GraphPass, PlanPass, _weight_reader
from treadle.runtime._compiling import _store
from treadle.testing import Sample, assert_keeps_contracts, assert_preserves_values, run_passes

# The pass drops the zero rows at the end of a product's weight, so their number shapes the program.
PLUGIN = """
import attrs, numpy as np
from treadle import ops
from treadle.ir import HostCall, HostFunction, TensorType, Value
from treadle.pipeline import GraphPass, hook

TREADLE_API = 1
DERIVED = []

def first_rows(matrix, count):
    DERIVED.append(count)
    return matrix[:count]

def types(matrix, count):
    return TensorType(matrix.dtype, (count, matrix.shape[1]))

GLOBAL = HostFunction(first_rows, types)

@attrs.frozen
class FirstRows(HostCall):
    name = "first-rows"
    matrix: Value
    count: int

    def infer(self):
        return (types(self.matrix, self.count),)

    def compute(self, matrix):
        return first_rows(matrix, self.count)

@attrs.frozen
class Trim(GraphPass):
    name = "trim"
    by: str = "class"

    def run(self, graph, context):
        def rewrite(node):
            if not isinstance(node, ops.MatMul) or (matrix := context.values(node.right)) is None:
                return None
            count = int(np.flatnonzero(matrix.any(1)).max()) + 1
            if self.by == "class":
                rows = FirstRows(node.right, count).output()
            else:
                function = GLOBAL if self.by == "global" else HostFunction(first_rows, types)
                rows = function(node.right, count=count)
            return ops.matmul(ops.slice_axis(node.left, -1, 0, count), rows)

        return graph.rewrite(rewrite)

@hook
def treadle_passes():
    return [Trim]
"""
X = normal(3, 12)


def weight(rows, seed=0):
    matrix = normal(12, 80, seed=seed)
    matrix[rows:] = 0
    return matrix


def layer(matrix, bias=0):
    b = Builder()
    product = b.MatMul(b.input("x", ["rows", 12]), b.Neg(-matrix))
    return b.model(b.Add(product, np.full(80, bias, np.float32), output="y"))


def trimming(by="class"):
    return {"insert": [{"pass": "trim", "after": "simplify", "options": {"by": by}}]}


@pytest.fixture
def plugin(site, tmp_path):
    site("trimming", PLUGIN)
    os.utime(tmp_path / "trimming.py", (0, 0))  # as if it were written before the process began
    _store._loaded.clear()
    return importlib.import_module("trimming")


@pytest.fixture
def compiles(plugin, caplog):
    """Load a model afresh and check its result. Gives whether the graph passes ran."""

    def compiles(matrix, bias=0, by="class"):
        caplog.clear()
        with caplog.at_level(logging.INFO, "treadle"):
            y = treadle.load(layer(matrix, bias), pipeline=trimming(by)).run({"x": X})["y"]
        np.testing.assert_allclose(y, X @ matrix + bias, atol=1e-5)
        return any("optimising" in message for message in caplog.messages)

    return compiles


@pytest.mark.parametrize("cached_in", ["memory", "disk"])
def test_only_equal_weights_share_a_program(compiles, cached_in, cache):
    results = []
    for rows, bias in [(4, 0), (9, 0), (4, 0), (9, 5)]:  # the pass does not read the bias
        results.append(compiles(weight(rows), bias))
        if cached_in == "disk":
            _store._loaded.clear()
        else:
            for entry in cache.iterdir():
                entry.unlink()
    assert results == [True, True, False, False]


def test_a_changed_file_of_external_data_gives_no_stale_program(plugin, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(layer(weight(4)), path, save_as_external_data=True, location="data")
    for matrix in weight(4), weight(9), weight(4, seed=1):
        (tmp_path / "data").write_bytes((-matrix).tobytes())
        y = treadle.load(path, pipeline=trimming()).run({"x": X})["y"]
        np.testing.assert_allclose(y, X @ matrix, atol=1e-5)


@pytest.mark.parametrize("by", ["class", "global"])
def test_a_cached_program_derives_weights_with_the_present_code(plugin, monkeypatch, by):
    def run():
        return treadle.load(layer(weight(4)), pipeline=trimming(by)).run({"x": X})["y"]

    def doubled(matrix, count):
        return 2 * matrix[:count]

    before = run()
    monkeypatch.setattr(plugin, "first_rows", doubled)
    monkeypatch.setattr(plugin, "GLOBAL", HostFunction(doubled, plugin.types))
    np.testing.assert_array_equal(run(), 2 * before)


@pytest.mark.parametrize(("by", "is_cached"), [("global", True), ("local", False)])
def test_a_function_that_a_pass_adds_is_cached_only_by_its_global_name(compiles, by, is_cached):
    assert compiles(weight(4), by=by)
    _store._loaded.clear()
    assert compiles(weight(4), by=by) != is_cached


def test_the_cache_holds_no_derived_weight(compiles, cache):
    compiles(matrix := weight(4))
    assert not any(matrix[0].tobytes() in entry.read_bytes() for entry in cache.iterdir())


def test_a_derived_weight_is_made_once_for_all_variants_and_layouts(plugin, device):
    matrix, pipeline = weight(4), device.options(**trimming())["pipeline"]
    model = treadle.load(layer(matrix), backend=device.backend, pipeline=pipeline, dynamic=False)
    inputs = [X, X, normal(5, 12)] + ([normal(12, 1400).T] if device.backend == "cpu" else [])
    for x in inputs:
        np.testing.assert_allclose(model.run({"x": x})["y"], x @ matrix, atol=1e-5)
    is_interpreted = device.backend == "reference"  # it evaluates the whole graph in each call
    assert len(plugin.DERIVED) == (len(inputs) if is_interpreted else 1)


def test_the_key_of_lower_covers_what_was_read(plugin):
    def key(matrix, pipeline):
        return treadle.load(layer(matrix), pipeline=pipeline).lower({"x": X}).key

    assert key(weight(4), trimming()) == key(weight(4), trimming()) != key(weight(5), trimming())
    assert key(weight(4), None) == key(weight(5), None)


def test_a_pipeline_that_reads_nothing_hashes_nothing(cache, monkeypatch):
    monkeypatch.delattr(_weight_reader, "hashlib")
    for _ in range(2):
        _store._loaded.clear()
        y = treadle.load(layer(weight(4))).run({"x": X})["y"]
        np.testing.assert_allclose(y, X @ weight(4), atol=1e-5)


def test_the_arrays_of_a_function_are_not_weights(plugin):
    captured = weight(4)
    compiled = treadle.jit(lambda x: x @ captured, pipeline=trimming())
    compiled(X)
    captured[:] = weight(12)
    np.testing.assert_allclose(compiled(X), X @ captured, atol=1e-5)
    assert plugin.DERIVED == []


def test_values_are_read_only_and_only_for_graph_passes():
    class Writing(GraphPass):
        name = "writing"

        def run(self, graph, context):
            context.values(graph.inputs[1])[0] = 0

    class Late(PlanPass):
        name = "late"

        def run(self, plan, context):
            context.values(ops.constant(1.0))

    def lower(step, before):
        pipeline = {"insert": [{"pass": step, "before": before}]}
        treadle.load(layer(weight(4)), pipeline=pipeline).lower({"x": X})

    with pytest.raises(treadle.TreadleError, match=r"'writing'.*read-only"):
        lower(Writing(), "simplify")
    with pytest.raises(PipelineError, match="only a graph pass can read"):
        lower(Late(), "plan-memory")


def test_text_has_no_weights_to_read(plugin):
    text = "graph(%x: float32(3, 12), %w: float32(12, 5) fixed) { %y = matmul(%x, %w) return %y }"
    with pytest.raises(UnsupportedError, match=r"'trim'.*IR text holds none"):
        run_passes(text, "trim")


@pytest.mark.parametrize("check", [assert_preserves_values, assert_keeps_contracts])
def test_the_assertions_give_a_pass_the_weights_of_their_sample(plugin, check):
    x, w = (Input(TensorType(DType.FLOAT32, s), s[1] == 80).output() for s in [(3, 12), (12, 80)])
    check(plugin.Trim(), Sample(Graph((x, w), (ops.matmul(x, w),)), [X, weight(4)]))


@pytest.fixture
def command(plugin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trim.yaml").write_text(json.dumps({"version": 1, **trimming()}))

    def command(name, matrix, *flags):
        onnx.save(layer(matrix), "model.onnx")
        words = [name, "model.onnx", "--shape=x=3,12", "--pipeline=trim.yaml", *flags]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return command


def test_explain_names_weights_as_the_cause_of_a_miss(command):
    reports = [
        json.loads(command("explain", weight(n), "--json", "--repeats=0")) for n in (4, 4, 9)
    ]
    assert [report["cache"]["status"] for report in reports] == ["miss", "hit", "miss"]
    assert [found["part"] for found in reports[2]["cache"]["differences"]] == ["weights"]
    assert [(c["name"], c["on_load"]) for c in reports[0]["host_calls"]] == [("first-rows", True)]


def test_opt_and_verify_give_a_pass_the_models_weights(command):
    assert "count=4" in command("opt", weight(4), "--pass=trim")
    command("verify", weight(4))


def test_export_stores_derived_weights_in_place_of_their_source(command, tmp_path):
    command("export", matrix := weight(4), "-o", "out")
    stored = (tmp_path / "out" / "model.weights").read_bytes()
    assert matrix[:4].tobytes() in stored
    assert len(stored) < matrix.nbytes
