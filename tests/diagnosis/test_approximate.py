"""`verify` measures an approximate step, and still finds a far smaller fault on either side."""

import itertools
import json
import logging
import runpy
from pathlib import Path

import attrs
import numpy as np
import pytest
from click.testing import CliRunner
from diagnosis.scaling import ScaleGraph, ScaleKernel, ScaleScheduler
from targets import normal

import treadle
from treadle import ops
from treadle.cli import main
from treadle.ir import DType, Graph, Input, Map, Op, TensorType
from treadle.pipeline import GraphPass, PlanPass
from treadle.testing import MiscompileError, assert_preserves_values, verify

slow = pytest.mark.slow
X = normal(6, 20)
ROUGH, SLIGHT = 1.05, 1.001  # an approximation, and a fault that is fifty times smaller
KINDS = {"graph": ScaleGraph, "scheduler": ScaleScheduler, "kernel": ScaleKernel}


def layers(x):
    """Three groups, which end with a tanh, an exp and a sine."""
    hidden = np.tanh(x @ x.T / 9)
    return np.sin(np.exp(hidden @ x / 9) @ x.T / 99)


def step(kind, op, factor, approximate):
    name = "rough" if approximate else "faulty"
    return type(name, (KINDS[kind],), {"name": name, "approximate": approximate})(op, factor)


def rough(kind, op="exp", factor=ROUGH):
    return step(kind, op, factor, True)


def faulty(kind, op):
    return step(kind, op, SLIGHT, False)


def pipeline(*steps):
    """Steps of one kind run in the order given."""
    places = {ScaleGraph: "fuse", ScaleKernel: "expand-elementary"}
    passes = [
        {"pass": step, "before": place}
        for step in steps
        for cls, place in places.items()
        if isinstance(step, cls)
    ]
    schedulers = [step for step in steps if isinstance(step, ScaleScheduler)]
    return {"insert": passes, "schedulers": [*schedulers, "default"]}


def check(chosen, function=layers, backend="reference:kernels", **options):
    return verify(function, [X], pipeline=chosen, backend=backend, **options)


def failure(*arguments, **options):
    with pytest.raises(MiscompileError) as caught:
        check(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("kind", KINDS)
def test_the_error_of_an_approximate_step_is_measured(kind):
    assert check(pipeline(rough(kind)), np.exp) == {"rough": pytest.approx(0.05, rel=1e-3)}
    assert check(pipeline(rough(kind)), np.tanh) == {}


@pytest.mark.parametrize("backend", ["reference:kernels", pytest.param("cpu", marks=slow)])
def test_each_of_several_approximate_steps_has_its_own_error(backend):
    factors = {"graph": 1.1, "scheduler": 1.01, "kernel": 1.001}
    steps = [
        type(kind, (KINDS[kind],), {"name": kind, "approximate": True})("exp", factor)
        for kind, factor in factors.items()
    ]
    errors = {kind: factor - 1 for kind, factor in factors.items()}
    assert check(pipeline(*steps), np.exp, backend) == pytest.approx(errors, rel=1e-2)


def neighbours():
    """A fault in the group before the approximated one, in that group, and in the next."""
    for approximation, fault, op in itertools.product(KINDS, KINDS, ["tanh", "exp", "sin"]):
        if approximation == fault == "scheduler" and op == "exp":
            continue  # a group has one scheduler
        orders = [True, False] if approximation == fault != "scheduler" else [True]
        for fault_first in orders:
            marks = [] if op == "exp" and fault_first else [slow]
            yield pytest.param(approximation, fault, op, fault_first, marks=marks)


@pytest.mark.parametrize(("approximation", "fault", "op", "fault_first"), list(neighbours()))
def test_a_slight_fault_is_blamed_and_shrunk(approximation, fault, op, fault_first):
    steps = [faulty(fault, op), rough(approximation)]
    chosen = pipeline(*(steps if fault_first else steps[::-1]))
    error = failure(chosen, (lambda x: np.exp(x / 9)) if op == "exp" else layers)
    assert "'faulty'" in error.culprit
    assert [node.op.text for node in error.graph.nodes] == [op]


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_faulty_plan_pass_is_blamed(kind):
    @attrs.frozen
    class Backwards(PlanPass):
        name = "backwards"

        def run(self, plan, context):
            return attrs.evolve(plan, run=plan.run[::-1])

    chosen = pipeline(rough(kind))
    chosen["insert"].append({"pass": Backwards(), "before": "plan-memory"})
    assert "'backwards'" in failure(chosen, seconds=0).culprit


@pytest.mark.parametrize("factor", [0.0, 2.0, np.nan, np.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_garbage_is_no_approximation(kind, factor):
    error = failure(pipeline(rough(kind, factor=factor)), lambda x: np.exp(x / 9))
    assert "'rough'" in error.culprit
    assert "too far off for an approximation" in str(error)
    assert len(error.graph.nodes) == 1


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_that_appears_only_in_a_later_group_is_blamed_on_the_approximation(kind):
    def fragile(x):
        return np.sqrt(np.exp(x * 0) @ np.ones((20, 2), np.float32) - 19.9)

    assert "'rough'" in failure(pipeline(rough(kind, factor=0.99)), fragile).culprit


@pytest.mark.parametrize("kind", KINDS)
def test_an_approximate_step_that_raises_is_blamed(kind):
    assert "'rough'" in failure(pipeline(rough(kind, factor="much")), np.exp).culprit


@pytest.mark.parametrize("kind", KINDS)
def test_an_output_that_is_all_rounding_noise_is_not_garbage(kind):
    def cancelling(x):
        powers = np.exp(x)
        return powers, (powers - powers.mean(1, keepdims=True)).sum(1)

    assert check(pipeline(rough(kind)), cancelling)["rough"] == pytest.approx(0.05, rel=1e-3)


def test_a_kernel_pass_may_approximate_the_copies_of_outputs():
    def repeating(x):
        return x, (y := np.exp(x)), y

    assert check(pipeline(rough("kernel", "load", 1.01)), repeating)["rough"] < 0.1


@attrs.frozen
class Quantise(GraphPass):
    """Rounds each tanh to a multiple of 1/127, so a last bit may change a value by a whole step."""

    name = "quantise"
    approximate = True

    def rewrite(self, node):
        if not (isinstance(node, Map) and node.op is Op.TANH):
            return None
        steps = ops.elementwise(Op.RINT, ops.elementwise(Op.MUL, node.output(), 127))
        return ops.elementwise(Op.DIV, steps, 127)


@pytest.mark.long
def test_roundings_that_snowball_blame_nobody_and_hide_no_fault():
    def deep(x, w):
        for _ in range(8):
            x = np.tanh(x @ w)
        return np.sin(x)

    arrays = normal(512, 256), normal(256, 256) / 8
    chosen = {"insert": [{"pass": Quantise(), "before": "fuse"}]}
    assert 1e-3 < verify(deep, arrays, pipeline=chosen)["quantise"] < 0.1
    chosen["insert"].append({"pass": faulty("kernel", "sin"), "before": "vectorize"})
    with pytest.raises(MiscompileError, match=r"pass 'faulty'.* at fault"):
        verify(deep, arrays, pipeline=chosen, seconds=0)


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_faulty_backend_is_blamed(kind, installed):
    error = failure(pipeline(rough(kind)), np.exp, "skewed")
    assert error.culprit == "backend 'skewed' from stranger"


def convolution(channels, side):
    shapes = (1, channels, side, side), (channels, channels, 3, 3)
    x, w = (Input(TensorType(DType.FLOAT32, s), k > 0).output() for k, s in enumerate(shapes))
    scale = ops.constant(np.linspace(0.1, 0.3, channels, dtype=np.float32).reshape(-1, 1, 1))
    scaled = ops.elementwise(Op.MUL, ops.convolve(x, w, [ops.Window(3)] * 2), scale)
    return Graph((x, w), (ops.elementwise(Op.SIN, scaled),)), [normal(*s) / 4 for s in shapes]


@slow
@pytest.mark.parametrize("size", [(64, 30), (128, 58)])
def test_the_fast_pipeline_is_measured_on_a_convolution_and_hides_no_fault(size):
    graph, arrays = convolution(*size)
    errors = verify(graph, arrays, pipeline="fast")
    assert errors.keys() == {"fold-scales", "winograd"}
    assert all(0 < error < 1e-4 for error in errors.values())
    assert verify(graph, arrays) == {}
    chosen = {
        "extends": "fast",
        "insert": [{"pass": faulty("kernel", "sin"), "after": "vectorize"}],
    }
    with pytest.raises(MiscompileError, match=r"pass 'faulty'.* at fault"):
        verify(graph, arrays, pipeline=chosen)


@pytest.fixture
def installed(site, tmp_path, monkeypatch):
    site("stranger", Path(__file__).with_name("scaling.py").read_text())
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text("import numpy as np\ndef f(x): return np.sin(np.exp(x) / 9)")


def invoke(command, *passes, flags=""):
    inserted = ", ".join(f"{{pass: {name}, before: {place}}}" for name, place in passes)
    Path("p.yaml").write_text(f"version: 1\ninsert: [{inserted}]")
    line = f"{command} program.py:f --pipeline p.yaml --backend reference:kernels {flags}"
    np.save("x.npy", X)
    return CliRunner().invoke(main, [*line.split(), "--input", "x=x.npy"], catch_exceptions=False)


def test_the_command_reports_the_error_and_checks_the_import_exactly(installed):
    np.save("y.npy", np.sin(np.exp(X) / 9))
    result = invoke("verify", ("rough", "fuse"), flags="--expect y.npy")
    assert result.exit_code == 0
    assert result.stdout.startswith("approximate: pass 'rough' from stranger adds a relative error")
    assert "but for the approximate steps, and the reference with y.npy" in result.stdout
    np.save("y.npy", np.load("y.npy") * SLIGHT)
    assert (
        "the tracing is at fault"
        in invoke("verify", ("rough", "fuse"), flags="--expect y.npy").stdout
    )


@slow
def test_a_reproducer_blames_the_same_step(installed, monkeypatch):
    monkeypatch.setenv("TREADLE_TUNING", "none")  # the reproducer sets it
    found = json.loads(
        invoke("verify", ("rough", "fuse"), ("slip", "unroll"), flags="--json").stdout
    )
    assert found["culprit"] == "pass 'slip' from stranger"
    (measured,) = found["approximations"]
    assert (measured["name"], measured["includes_backend"]) == ("rough", False)
    assert 0.01 < measured["error"] < 0.06
    with pytest.raises(MiscompileError, match="pass 'slip' from stranger is at fault"):
        runpy.run_path(found["reproducer"])


def test_the_debug_pipeline_compares_later_passes_with_the_approximation(caplog):
    def call(*steps):
        chosen = pipeline(*steps) | {"extends": "debug"}
        return treadle.jit(layers, pipeline=chosen, backend="reference")(X)

    with caplog.at_level(logging.INFO, "treadle"):
        call(rough("graph"))
    assert "pass 'rough' from <instance> adds a relative error of 0.0" in caplog.text
    with pytest.raises(treadle.PipelineError, match=r"'faulty'.* changed a value"):
        call(rough("graph"), faulty("graph", "sin"))
    with pytest.raises(treadle.PipelineError, match=r"'rough'.* too far off"):
        call(rough("graph", factor=np.nan))


@pytest.mark.parametrize("kind", KINDS)
def test_an_assertion_bounds_the_error(kind):
    assert_preserves_values(rough(kind), np.exp, X, max_error=0.06)
    with pytest.raises(MiscompileError, match=r"relative error of 0\.05, above 0\.04"):
        assert_preserves_values(rough(kind), np.exp, X, max_error=0.04)
    with pytest.raises(treadle.InputError, match="max_error"):
        assert_preserves_values(rough(kind), np.exp, X, max_error=1)


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_slight_approximation_passes_on_random_programs(kind):
    assert_preserves_values(rough(kind, "tanh", SLIGHT), seeds=range(24))


def test_an_option_named_approximate_declares_nothing():
    @attrs.frozen
    class Gelu(ScaleGraph):
        name = "gelu"
        approximate: str = "tanh"

    assert "'gelu'" in failure(pipeline(Gelu("exp", ROUGH)), np.exp).culprit
