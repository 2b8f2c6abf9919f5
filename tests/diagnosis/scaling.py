"""A plugin whose steps each multiply the results of one op by a factor."""

import functools

import attrs

from treadle import ops
from treadle.ir import Load, Op, map_statements, map_values
from treadle.pipeline import Choice, Context, GraphPass, KernelPass, Scheduler, hook
from treadle.pipeline._config import load_pipeline
from treadle.runtime import Backend
from treadle.runtime._selection import select_device
from treadle.schedule import Schedule

TREADLE_API = 1


def is_op(item, op):
    name = "load" if isinstance(item, Load) else getattr(getattr(item, "op", None), "text", None)
    return name == op


def scaled(kernel, op, factor):
    def scale(expr):
        return expr * factor if is_op(expr, op) else expr

    return attrs.evolve(kernel, body=map_statements(kernel.body, lambda s: [map_values(s, scale)]))


@attrs.frozen
class ScaleGraph(GraphPass):
    op: str = "exp"
    factor: float = 1.05

    def rewrite(self, node):
        return ops.elementwise(Op.MUL, node.output(), self.factor) if is_op(node, self.op) else None


@attrs.frozen
class ScaleKernel(KernelPass):
    op: str = "exp"
    factor: float = 1.05

    def run(self, kernel, context):
        return scaled(kernel, self.op, self.factor)


@functools.cache
def default_schedulers():
    return tuple(entry.item for entry in load_pipeline("default").schedulers)


def usual_scheduler(group, traits):
    return Context(traits, default_schedulers()).scheduler_for(group)


@attrs.frozen
class ScaleScheduler(Scheduler):
    op: str = "exp"
    factor: float = 1.05

    def refusal(self, group, traits):
        has_op = any(is_op(node, self.op) for node in group.graph.nodes)
        return None if has_op and usual_scheduler(group, traits) else "not mine"

    def candidates(self, group, traits):
        usual = next(usual_scheduler(group, traits).candidates(group, traits))
        usual = usual.build() if isinstance(usual, Choice) else usual
        kernels = usual.lower(traits) if isinstance(usual, Schedule) else usual
        yield [scaled(kernel, self.op, self.factor) for kernel in kernels]


class Rough(ScaleGraph):
    name = "rough"
    approximate = True


@attrs.frozen
class Slip(KernelPass):
    name = "slip"

    def run(self, kernel, context):
        return scaled(kernel, "load", 1.001)


class Skewed(Backend):
    """`cpu`, but it loads every number a little too large."""

    name = "skewed"

    def devices(self):
        original = select_device("cpu")

        class Device(type(original)):
            def emit(self, kernel, names):
                return original.emit(scaled(kernel, "load", 1.001), names)

        device = Device.__new__(Device)
        device.__dict__.update(vars(original), name=self.name)
        return [device]


@hook
def treadle_passes():
    return [Rough, Slip]


@hook
def treadle_backends():
    return [Skewed()]
