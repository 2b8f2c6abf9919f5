"""Break each rule by which two names share memory, and see a check or a random program notice."""

import types

import attrs
import numpy as np
import pytest
from targets import DRIVEN, Target

import treadle
from treadle import PipelineError, UnsupportedError, ops
from treadle.ir import (
    Allocate,
    Buffer,
    DType,
    Graph,
    Input,
    KernelBuilder,
    Lifetime,
    TensorType,
    slots_of,
    walk_steps,
)
from treadle.pipeline import PlanPass, Scheduler
from treadle.pipeline._planning._builder import PlanBuilder
from treadle.pipeline._planning._lowering import Lowering
from treadle.plugins.elementwise import _update
from treadle.plugins.memory import _reuse
from treadle.runtime._running import _driver
from treadle.testing import Sample, assert_preserves_values, random_control_flow

X = Input(TensorType(DType.INT32, (4,))).output()


@attrs.frozen
class Reverses(Scheduler):
    """Its output inherits its input. `write(group)` gives pairs of buffers, to copy in reverse."""

    name = "reverses"
    write: object

    def refusal(self, group, traits):
        return None if group.graph.nodes else "it is a copy"

    def inherits(self, group):
        return dict.fromkeys(group.graph.outputs, group.graph.inputs[0])

    def candidates(self, group, traits):
        kernels = []
        for source, target in self.write(*group.sources.values(), *group.results.values()):
            k = KernelBuilder("reverse")
            with k.loop(4) as i:
                k.store(target[i], k.load(source[3 - i]))
            kernels.append(k.finish())
        yield kernels


def reverse_with(write, output=None):
    pipeline = {"passes": [], "schedulers": [Reverses(write), "naive"]}
    graph = Graph((X,), (output or ops.flip(X, [0]),))
    run = treadle.compile(graph, backend="reference:kernels", pipeline=pipeline)
    return run(np.int32([1, 2, 3, 4]))[0].tolist()


def test_a_scheduler_may_read_what_it_inherits_only_before_it_writes():
    a, b = (Buffer(DType.INT32, (4,)) for _ in range(2))
    assert reverse_with(lambda x, y: [(x, a), (a, b), (b, y)]) == [4, 3, 2, 1]
    for write in (lambda x, y: [(x, y)], lambda x, y: [(x, a), (a, y), (x, b)]):
        with pytest.raises(PipelineError, match=r"'reverses'.*reads an input while or after"):
            reverse_with(write)


def test_an_output_cannot_inherit_an_input_of_another_size():
    with pytest.raises(PipelineError, match="cannot inherit"):
        reverse_with(lambda x, y: [], ops.tile(X, [2]))


def takes_a_live_slot(patch):
    real = PlanBuilder.take

    def take(builder, slot, type_):
        is_scratch = builder.slots[slot].lifetime is Lifetime.SCRATCH
        return slot if is_scratch else real(builder, slot, type_)

    patch.setattr(PlanBuilder, "take", take)


def overwrites_an_argument(patch):
    real = PlanBuilder.take

    def take(builder, slot, type_):
        is_argument = builder.slots[slot].lifetime is Lifetime.INPUT
        return slot if is_argument else real(builder, slot, type_)

    patch.setattr(PlanBuilder, "take", take)


def overwrites_hoisted_work(patch):
    real = PlanBuilder.take

    def take(builder, slot, type_):
        loop = builder.place.invariants
        made = [step.slot for step in loop.steps if isinstance(step, Allocate)] if loop else []
        return slot if slot in made else real(builder, slot, type_)

    patch.setattr(PlanBuilder, "take", take)


def hoists_what_a_trip_changes(patch):
    real = PlanBuilder.inside

    def inside(builder, invariants=None):
        if invariants:
            invariants.slots.update(range(len(builder.slots)))  # the carried values among them
        return real(builder, invariants)

    patch.setattr(PlanBuilder, "inside", inside)


def forgets_that_a_swap_moves_both_slots(patch):
    real = Lowering._move

    def move(lowering, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            real(lowering, [source], [target])

    patch.setattr(Lowering, "_move", move)


def ignores_a_loops_back_edge(patch):
    def timeline(steps):
        return [*map(slots_of, walk_steps(steps))]

    patch.setattr(_reuse, "_timeline", timeline)


def updates_in_place_what_it_still_reads(patch):
    patch.setattr(_update, "_is_safe_in_place", lambda *_: True)


# Each with a seed that is known to catch it. That is tried first to save time, but any will do.
MUTANTS = {
    takes_a_live_slot: 2,
    overwrites_an_argument: 0,
    overwrites_hoisted_work: 28,
    hoists_what_a_trip_changes: 8,
    forgets_that_a_swap_moves_both_slots: 7,
    ignores_a_loops_back_edge: 9,
    updates_in_place_what_it_still_reads: 3,
}


@pytest.mark.slow
@pytest.mark.parametrize("mutate", MUTANTS, ids=lambda mutate: mutate.__name__)
def test_random_programs_catch_a_compiler_that(mutate, monkeypatch):
    target = Target("reference:kernels", DRIVEN)
    # A mutant may spoil a loop's condition, so that it would never end.
    monkeypatch.setattr(_driver, "itertools", types.SimpleNamespace(count=lambda: range(9)))
    for seed in (MUTANTS[mutate], *range(40)):
        sample = random_control_flow(seed)
        with monkeypatch.context() as patch:
            mutate(patch)
            try:
                target.check_sample(sample)
            except (AssertionError, treadle.TreadleError):
                break
    else:
        pytest.fail("no random program notices")
    target.check_sample(sample)


@attrs.frozen
class FromBeforeLoops(PlanPass):
    """It takes every step for a launch."""

    name = "from-before-loops"
    seen: object
    repeats: bool = False

    def run(self, plan, context):
        self.seen(sum(len(launch.slots) for launch in plan.run))
        return attrs.evolve(plan, run=plan.run + plan.run[-1:] * self.repeats)


def test_a_plan_pass_that_knows_no_control_flow_may_look_but_not_change():
    graph = Graph((X,), tuple(ops.loop(lambda _, x: [ops.add(x, 1)], [X], trips=3)))
    sample, seen = Sample(graph, [np.int32([0, 1, 2, 3])], expected=[np.int32([3, 4, 5, 6])]), []
    looks, changes = (FromBeforeLoops(seen.append, repeats) for repeats in (False, True))
    Target("reference:kernels", {"passes": ["fuse", looks], "remove": ["sequential"]}).check_sample(
        sample
    )
    assert seen[0] > 0
    with pytest.raises(UnsupportedError, match=r"'from-before-loops'.*set handles_control"):
        Target(
            "reference:kernels", {"passes": ["fuse", changes], "remove": ["sequential"]}
        ).check_sample(sample)


@attrs.frozen
class Repeats(PlanPass):
    name = "repeats"

    def run(self, plan, context):
        return attrs.evolve(plan, run=plan.run[:1] + plan.run)


@pytest.mark.slow
def test_the_assertions_give_such_a_pass_no_control_flow():
    assert_preserves_values(Repeats(), seeds=[4])
