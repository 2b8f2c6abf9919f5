"""Schedulers that hand a test's own kernel or steps to the pipeline."""

import attrs

from treadle.ir import KernelBuilder
from treadle.pipeline import Scheduler
from treadle.schedule import Schedule


@attrs.frozen
class Written(Scheduler):
    """`write(builder, *inputs, *outputs)` builds the kernel for every group."""

    name = "written"
    write: object

    def refusal(self, group, traits):
        return None

    def candidates(self, group, traits):
        builder = KernelBuilder("written")
        self.write(builder, *group.sources.values(), *group.results.values())
        yield [builder.finish()]


@attrs.frozen
class Stepped(Scheduler):
    name = "stepped"
    steps: tuple

    def refusal(self, group, traits):
        return "it holds a composite" if group.composites else None

    def candidates(self, group, traits):
        yield Schedule(group).apply(*self.steps)
