"""Random programs give NumPy's results, and the comparison notices when they do not."""

import json
import re

import attrs
import numpy as np
import pytest

from differential.__main__ import Tally, main
from differential.compare import TARGETS, faults
from differential.forms import FORMS, LEFT_OUT
from differential.generate import cases, numbered, shrunk
from differential.oracle import Case
from differential.program import Input, Program, Step
from treadle import ops
from treadle.ir import Map, Op
from treadle.pipeline import GraphPass
from treadle.pipeline._config import load_pipeline
from treadle.plugins.numpy import SECTIONS


def drawn(numbers, form=None):
    return [case for _, case in numbered(cases(form), numbers)]


def on(target):
    backend = re.match(r"opencl|cuda|", target)[0] or "cpu"
    return pytest.param(target, marks=[pytest.mark.backend(backend), pytest.mark.slow])


def assert_right(some, target):
    assert not [fault for fault in faults(some, target) if not fault.is_refusal]


def test_every_converter_is_generated_or_left_out_for_a_reason():
    generated = {name for form in FORMS for name in re.findall(r"np\.([\w.]+)\(", form.text)}
    assert {name for part in SECTIONS.values() for name in part} - generated == set(LEFT_OUT)


@pytest.mark.parametrize(
    "numbers", [range(40), pytest.param(range(40, 140), marks=pytest.mark.slow)]
)
def test_programs_agree_with_numpy_on_the_reference(numbers):
    for case in drawn(numbers):
        assert_right([case], "reference")


@pytest.mark.slow
def test_every_form_can_be_drawn_and_agrees_with_numpy():
    some = [next(numbered(cases(form), range(n, n + 9)))[1] for n, form in enumerate(FORMS)]
    for start in range(0, len(some), 20):
        assert_right(some[start : start + 20], "reference")


@pytest.mark.parametrize("name", [on(target) for target in TARGETS[1:]])
def test_programs_agree_with_numpy_on_each_target(name):
    start = 1000 + 10 * TARGETS.index(name)
    assert_right(drawn(range(start, start + (2 if "opencl" in name else 3))), name)


@attrs.frozen
class Planted(GraphPass):
    """It puts `wrong(operands)` in the place of an op on floats."""

    name = "planted"
    op: Op
    wrong: object

    def rewrite(self, node):
        hit = isinstance(node, Map) and node.op is self.op and node.types[0].dtype.kind == "f"
        return self.wrong(*node.operands).output() if hit else None


def planted(op, wrong):
    return load_pipeline({"passes": [Planted(op, wrong)]})


def swapped(a, b):
    return Map(Op.SUB, (b, a))


def negated(a):
    """Wrong only in the sign of a zero."""
    return Map(Op.SUB, (Map(Op.SUB, (a, a)).output(), a))


def by_reciprocal(a, b):
    """Wrong only in the last bit."""
    return Map(Op.MUL, (a, ops.elementwise(Op.DIV, 1, b)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "op", "wrong"),
    [("-{real}", Op.NEG, negated), ("{real} / {like}", Op.DIV, by_reciprocal)],
)
def test_a_subtle_planted_fault_is_caught(text, op, wrong):
    pipeline = planted(op, wrong)
    some = drawn(range(12), Step("monotone", text))
    assert not faults(some, "reference")
    assert " is wrong in " in faults(some, "reference", pipeline)[0].message


def test_a_planted_fault_is_found_in_a_batch():
    found = faults(drawn(range(24)), "reference", planted(Op.SUB, swapped))
    assert 0 < len(found) < 12
    assert all(len(fault.programs) == 1 and " is wrong in " in fault.message for fault in found)


@pytest.mark.slow
def test_a_planted_fault_is_shrunk():
    pipeline = planted(Op.SUB, swapped)

    def fails(case):
        return faults([case], "reference", pipeline)

    number = next(
        n for n, c in numbered(cases(), range(99)) if len(c.program.lines) > 6 and fails(c)
    )
    small = shrunk(cases(), number, fails, 30)
    assert fails(small)
    assert len(repr(small.program)) < len(repr(drawn([number])[0].program))


def test_the_bound_follows_the_conditioning_of_the_program():
    lines = {
        0: Input("float32", (64,), "offset"),
        1: Step("mean", "v0.mean()"),
        2: Step("monotone", "v0 - v1"),
        3: Step("elementary", "np.log(v0)"),
    }
    case = Case.of(Program(lines, (2, 3)))
    x = lines[0].array()
    in_order = x - np.cumsum(x)[-1] / 64
    assert not np.allclose(in_order, case.values[2].value, 1e-4, 0)  # it cancels
    assert case.fault(2, in_order) is None
    assert case.fault(2, x - x[1:].sum() / 64)
    assert case.fault(3, np.log(x)) is None
    assert case.fault(3, np.log(x) * np.float32(1 + 1e-6))


@pytest.mark.slow
def test_the_long_mode_goes_on_from_its_journal(tmp_path, monkeypatch):
    monkeypatch.setattr("differential.__main__.ROUND", 6)
    journal = tmp_path / "journal"
    arguments = [str(journal), "--targets", "reference+default", "--count"]
    assert main([*arguments, "6"]) == 0
    journal.write_text(journal.read_text() + json.dumps({"next": 99})[:-2])
    assert main([*arguments, "12"]) == main([*arguments, "99", "--minutes", "0"]) == 0
    tally = Tally(journal)
    assert tally.next == len(tally.seen) == tally.counts["programs"]["reference"] == 12
    assert tally.counts["programs"]["reference+default"] > 0
