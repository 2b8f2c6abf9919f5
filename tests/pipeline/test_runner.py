import attrs
import numpy as np
import pytest
from by_hand import Written
from targets import normal

import treadle
from treadle import IRError, PipelineError, RaceError
from treadle.ir import Barrier, Map, Op, map_statements
from treadle.pipeline import GraphPass, KernelPass

X = normal(4, 2048)


def lower(function=lambda x: x.sum(1), **pipeline):
    return treadle.jit(function, pipeline={"extends": "gpu-schedules", **pipeline}).lower(X)


def test_without_the_barriers_pass_the_checker_names_the_race():
    with pytest.raises(
        RaceError, match=r"(?s)local buffer 'partial'.*thread \d+ writes.*lacks the 'barriers'"
    ):
        lower(remove=["barriers"])


def test_a_race_is_blamed_on_the_pass_that_brought_it_in():
    @attrs.frozen
    class Careless(KernelPass):
        name = "careless"

        def run(self, kernel, context):
            body = map_statements(kernel.body, lambda s: () if isinstance(s, Barrier) else (s,))
            return attrs.evolve(kernel, body=body)

    with pytest.raises(RaceError, match="brought in by pass 'careless'"):
        lower(insert=[{"pass": Careless(), "after": "barriers"}])


def test_a_malformed_kernel_is_blamed_on_its_pass():
    @attrs.frozen
    class Forgetful(KernelPass):
        name = "forgetful"

        def run(self, kernel, context):
            return attrs.evolve(kernel, groups=())

    with pytest.raises(IRError, match="malformed after pass 'forgetful'"):
        lower(insert=[{"pass": Forgetful(), "before": "unroll"}])


def test_an_exception_names_its_pass():
    @attrs.frozen
    class Broken(GraphPass):
        name = "broken"

        def rewrite(self, node):
            return {}["key"]

    with pytest.raises(PipelineError, match=r"pass 'broken' from .* failed: KeyError"):
        lower(insert=[{"pass": Broken(), "after": "simplify"}])


def test_the_debug_pipeline_catches_a_changed_value():
    @attrs.frozen
    class Swap(GraphPass):
        name = "swap"

        def rewrite(self, node):
            swaps = isinstance(node, Map) and node.op is Op.SUB
            return Map(Op.SUB, node.operands[::-1]).output() if swaps else None

    def centre(x):
        return x - x.mean(1, keepdims=True)

    np.testing.assert_allclose(treadle.jit(centre, pipeline="debug")(X), centre(X), atol=1e-6)
    with pytest.raises(PipelineError, match=r"pass 'swap'.*changed a value: output 0 differs"):
        lower(centre, extends="debug", insert=[{"pass": Swap(), "after": "simplify"}])


def test_when_no_scheduler_accepts_each_says_why():
    with pytest.raises(PipelineError, match="elementwise: it holds a reduce"):
        lower(schedulers=["elementwise"])


def test_a_scheduler_must_write_its_outputs():
    with pytest.raises(PipelineError, match=r"scheduler 'written'.*never write"):
        lower(schedulers=[Written(lambda builder, x, y: None)])
