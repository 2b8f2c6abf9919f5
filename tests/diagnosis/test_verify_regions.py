"""`treadle verify` finds, blames and shrinks a fault inside a loop, a branch or a stage."""

import json
import runpy
from pathlib import Path

import attrs
import numpy as np
import pytest
from click.testing import CliRunner
from control_graphs import graph_of, row, total
from targets import normal

from treadle import ops
from treadle.cli import main
from treadle.ir import (
    Apply,
    BindSize,
    Loop,
    Map,
    Op,
    format_graph,
    map_statements,
    map_values,
    staged,
)
from treadle.pipeline import GraphPass, KernelPass
from treadle.testing import MiscompileError, verify

slow = pytest.mark.slow
X = normal(9, 6)


def tanh(x):
    return ops.elementwise(Op.TANH, x)


def in_a_loop(x):
    def step(t, h):
        return [tanh(ops.subtract(ops.multiply(h, 0.5), tanh(row(x, t))))]

    return [tanh(*ops.loop(step, [tanh(row(x, 0))], trips=9))]


def in_a_branch(x):
    is_large = ops.less(0, total(ops.multiply(x, x)))
    return ops.cond(is_large, lambda: [tanh(ops.subtract(tanh(x), x))], lambda: [x])


def positives(x):
    return ops.run_time_size(total(ops.cast(ops.less(0, row(x, 0)), ops.constant(0).dtype)))


def in_a_stage(x):
    head = ops.slice_axis(x, 0, 0, positives(x))
    return [tanh(ops.subtract(tanh(head), head))]


@pytest.fixture
def command(site, tmp_path, monkeypatch):
    site("stranger", Path(__file__).with_name("faulty.py").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_TUNING", "none")  # a reproducer sets it
    np.save("x.npy", X)

    def run(build, pipeline, *flags):
        Path("program.tir").write_text(format_graph(staged(graph_of(build, X))))
        Path("mine.yaml").write_text(f"version: 1\n{pipeline}\n")
        words = ["program.tir", "--pipeline", "mine.yaml", "--input", "0=x.npy", "--json"]
        result = CliRunner().invoke(main, ["verify", *words, *flags], catch_exceptions=False)
        return json.loads(result.stdout) | {"status": result.exit_code}

    return run


FAULTS = {
    "pass 'swap'": "insert: [{pass: swap, after: simplify}]",
    "pass 'peephole'": "insert: [{pass: peephole, after: vectorize}]",
    "scheduler 'subtractions'": "schedulers: [subtractions, default]\nremove: [sequential]",
}


@pytest.mark.parametrize(
    ("build", "culprit"),
    [
        (in_a_loop, "pass 'swap'"),
        (in_a_stage, "pass 'swap'"),
        (in_a_branch, "pass 'swap'"),
        pytest.param(in_a_loop, "scheduler 'subtractions'", marks=slow),
        pytest.param(in_a_stage, "scheduler 'subtractions'", marks=slow),
        pytest.param(in_a_loop, "pass 'peephole'", marks=slow),
        pytest.param(in_a_branch, "pass 'peephole'", marks=slow),
    ],
)
def test_a_fault_in_a_body_is_named_on_its_one_op_and_reproduced(command, build, culprit):
    found = command(build, FAULTS[culprit])
    assert (found["culprit"], found["shrunk_ops"]) == (f"{culprit} from stranger", 1)
    assert " = sub(" in found["graph"]
    with pytest.raises(MiscompileError, match=culprit):
        runpy.run_path(found["reproducer"])


def verified(build, item, **options):
    pipeline = {"insert": [{"pass": item, "before": "fuse"}]}
    return verify(graph_of(build, X), [X], pipeline=pipeline, backend="reference", **options)


@pytest.mark.slow
def test_a_fault_that_needs_its_loop_keeps_the_loop_and_little_else():
    @attrs.frozen
    class Hasty(GraphPass):
        name = "hasty"

        def rewrite(self, node):
            if isinstance(node, Loop):
                return attrs.evolve(node, trips=node.trips - 1).outputs
            return None

    with pytest.raises(MiscompileError, match="pass 'hasty'") as caught:
        verified(in_a_loop, Hasty())
    (loop,) = caught.value.graph.nodes
    assert loop.trips == 2
    assert len(loop.body.nodes) == 1


def test_an_output_of_another_shape_is_a_mismatch():
    @attrs.frozen
    class Greedy(GraphPass):
        name = "greedy"

        def rewrite(self, node):
            if isinstance(node, BindSize):
                return BindSize(ops.add(node.count, 1), node.size).outputs
            return None

    count = int((X[0] > 0).sum())
    with pytest.raises(MiscompileError, match=rf"'greedy'.* is bool\({count + 1}, 0\), not"):
        verified(in_a_stage, Greedy())


def counting_to(limit):
    def build(x):
        def step(_, going, count):
            return ops.less(count, limit), ops.add(count, 1)

        return ops.loop(
            step,
            [ops.less(0, ops.multiply(*[row(row(x, 0), 0)] * 2)), ops.constant(0)],
            tested=True,
        )[1:]

    return build


def test_a_pass_that_makes_a_loop_endless_is_named(monkeypatch):
    monkeypatch.setattr("treadle.diagnosis._trials._PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr("treadle.diagnosis._trials._REFERENCE_RUNS", 0)

    @attrs.frozen
    class Idle(GraphPass):
        name = "idle"

        def rewrite(self, node):
            if isinstance(node, Map) and node.op is Op.ADD:
                return node.operands[0]
            return None

    with pytest.raises(MiscompileError, match=r"pass 'idle'.*no longer ends"):
        verified(counting_to(3), Idle(), seconds=0)


def test_the_time_limit_cuts_a_long_loop_off(command):
    found = command(counting_to(2**60), "", "--seconds", "0.3")
    assert (found["status"], found["timed_out"]) == (3, True)


@slow
@pytest.mark.parametrize("build", [in_a_loop, in_a_stage])
def test_an_approximate_kernel_pass_is_measured_inside_a_body(build):

    @attrs.frozen
    class Scaled(KernelPass):
        name, approximate = "scaled", True

        def run(self, kernel, context):
            def scale(e):
                return e * 1.01 if isinstance(e, Apply) and e.op is Op.TANH else e

            body = map_statements(kernel.body, lambda s: [map_values(s, scale)])
            return attrs.evolve(kernel, body=body)

    pipeline = {"insert": [{"pass": Scaled(), "before": "vectorize"}]}
    errors = verify(graph_of(build, X), [X], pipeline=pipeline, backend="cpu")
    assert 0.001 < errors["scaled"] < 0.1
