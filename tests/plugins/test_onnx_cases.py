import runpy
import unittest
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from encoder import Builder
from onnx import helper
from onnx.backend.test import BackendTest
from targets import normal

from treadle import BackendError, InputError, UnsupportedError
from treadle.pipeline._registry import registry
from treadle.plugins.onnx import backend

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "onnx_cases.py"))


@pytest.fixture(scope="module")
def cases():
    return SCRIPT["node_cases"]()


def case_of(op, x, expected):
    b, x = Builder(), np.float32(x)
    model = b.model(getattr(b, op)(b.input("x", x.shape)))
    data_sets = [([x], [np.float32(expected)])]
    return SimpleNamespace(model=model, data_sets=data_sets, rtol=1e-3, atol=1e-7)


def ops_in(case):
    return {f"{node.domain}.{node.op_type}".lstrip(".") for node in case.model.graph.node}


def passing(cases, **options):
    """The cases that pass. Any other must be refused, or expect a rounding error."""
    outcomes = {case.name: SCRIPT["outcome"](case, **options) for case in cases}
    assert not {name: why for name, (kind, why) in outcomes.items() if kind in ("wrong", "crashed")}
    return [case for case in cases if outcomes[case.name][0] == "passed"]


@pytest.mark.slow
def test_a_sample_of_the_node_cases_passes_on_the_cpu(cases):
    # By name, so that new cases in ONNX do not change which of the others are taken.
    sample = [case for case in cases if zlib.crc32(case.name.encode()) % 16 == 0]
    assert len(passing(sample)) >= 0.65 * len(sample) > 50


@pytest.mark.slow
def test_every_converter_passes_its_node_cases_in_the_interpreter(cases):
    ops = set(registry().converters("onnx"))
    own = [case for case in cases if ops_in(case) <= ops]
    passed = passing([case for case in own if "_expanded" not in case.name], backend="reference")
    # The other tests cover these, whose results the standard leaves open.
    drawing = {op for op in ops if op.startswith(("Random", "Bernoulli", "Multinomial"))}
    # ONNX has few cases or none for these, so they are compared with ONNX Runtime.
    others = {op for op in ops if op.startswith(("com.microsoft.", "ai.onnx.ml.", "Simplified"))}
    assert set().union(*map(ops_in, passed)) - others == ops - drawing - others


@pytest.mark.parametrize(
    ("op", "x", "expected", "kind"),
    [
        ("Neg", [[1, 2]], [[-1, -2]], "passed"),
        ("TfIdfVectorizer", [[1]], 1, "refused"),
        ("Neg", [[1, 0]], [[-1, 2e-7]], "rounding"),
        ("Not", [[1, 2]], [[1, 2]], "crashed"),
    ],
)
def test_each_outcome_is_told_apart(op, x, expected, kind):
    assert SCRIPT["outcome"](case_of(op, x, expected), backend="reference")[0] == kind


@pytest.mark.parametrize("expected", [[-1, 0], [-1, 2e-7]])
def test_a_wrong_value_is_never_put_down_to_rounding(expected, monkeypatch):
    monkeypatch.setattr(backend, "run_model", lambda model, inputs: inputs)
    assert SCRIPT["outcome"](case_of("Neg", [1, 0], expected))[0] == "wrong"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_onnx_own_runner_drives_the_backend():
    runner = BackendTest(backend).include("^test_(gemm_all_attributes|melweightmatrix)_cpu$")
    result = runner.test_suite.run(unittest.TestResult())
    ((refused, trace),) = result.errors
    assert "melweightmatrix" in refused.id()
    assert "UnsupportedError" in trace
    skipped = {test.id() for test, _ in result.skipped}
    assert not result.failures
    assert not any("gemm_all_attributes_cpu" in name for name in skipped)


def test_a_prepared_model_takes_a_list_or_a_mapping_and_names_its_outputs():
    b, x, y = Builder(), normal(3), normal(3, seed=1)
    model = b.model(b.Sub(b.input("x", [3]), b.input("y", [3]), output="x - y"))
    prepared = backend.prepare(model, backend="reference")
    np.testing.assert_array_equal(prepared.run([x, y])[0], x - y)
    np.testing.assert_array_equal(prepared.run({"y": y, "x": x})["x - y"], x - y)
    with pytest.raises(InputError, match=r"expected the inputs \['x', 'y'\], but got 1"):
        prepared.run(x)


def test_a_node_runs_in_the_opset_that_is_asked_for():
    x = normal(2, 3, 4)
    node = helper.make_node("Softmax", ["x"], ["y"])
    np.testing.assert_allclose(backend.run_node(node, [x]).y.sum(2), 1, 1e-6)
    old = backend.run_node(node, [x], opset_version=11, backend="reference")
    np.testing.assert_allclose(old.y.sum((1, 2)), 1, 1e-6)


def test_an_unknown_op_is_an_error_and_not_a_skip():
    with pytest.raises(UnsupportedError, match="TfIdfVectorizer"):
        backend.run_node(helper.make_node("TfIdfVectorizer", ["x"], ["y"]), [normal(2, 2)])


def test_devices():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:999")
    assert not backend.supports_device("TPU")
    with pytest.raises(BackendError, match="not 'TPU'"):
        backend.prepare(Builder().model(), "TPU")
