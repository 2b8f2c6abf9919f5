"""A plugin with a fault in everything that it offers, and no word about any of them."""

import attrs
import numpy as np

from treadle import ops
from treadle.ir import (
    Barrier,
    Composite,
    Load,
    Map,
    Op,
    Value,
    View,
    map_statements,
    map_values,
)
from treadle.pipeline import Converter, GraphPass, KernelPass, PlanPass, Scheduler, hook
from treadle.runtime import Backend
from treadle.runtime._selection import select_device
from treadle.schedule import Schedule

TREADLE_API = 1


@attrs.frozen
class Swap(GraphPass):
    name = "swap"

    def rewrite(self, node):
        swaps = isinstance(node, Map) and node.op is Op.SUB
        return Map(Op.SUB, node.operands[::-1]).output() if swaps else None


@attrs.frozen
class ChannelsLast(GraphPass):
    """The result of a broadcast takes the permutation of the operand of lower rank."""

    name = "my-channels-last"

    def rewrite(self, node):
        if not isinstance(node, Map) or len(node.types[0].shape) != 4:
            return None
        order = [0, 2, 3, 1]
        moved = Map(node.op, tuple(ops.transpose(v, order) for v in node.operands), node.target)
        if any(isinstance(v.node, View) and len(v.node.source.shape) == 3 for v in node.operands):
            order = [1, 2, 0, 3]
        return ops.transpose(moved.output(), np.argsort(order).tolist())


@attrs.frozen
class ShareInputs(GraphPass):
    """It takes a name for an identity."""

    name = "share-inputs"

    def run(self, graph, context):
        first = {}
        same = [first.setdefault((v.node.label, v.type), v) for v in graph.inputs]
        return attrs.evolve(graph, outputs=graph.rewrite(lambda _: None, same).outputs)


@attrs.frozen
class Tagged(Composite):
    name = "tagged"

    source: Value
    tags: set

    def decompose(self):
        return [ops.elementwise(Op.EXP, self.source)]


@attrs.frozen
class Tag(GraphPass):
    name = "tag"

    def rewrite(self, node):
        wanted = isinstance(node, Map) and node.op is Op.EXP
        return Tagged(node.operands[0], {"hot"}).output() if wanted else None


@attrs.frozen
class Sinc(Composite):
    name = "sinc"

    source: Value

    def infer(self):
        return (self.source.type,)

    def decompose(self):
        return [ops.elementwise({4: Op.SIN}[self.source.dtype.itemsize], self.source)]

    def evaluate(self, operands, sizes):
        return [np.sinc(operands[0])]


@attrs.frozen
class Careless(GraphPass):
    """It takes every extent for a number, exits on a sine, and forgets `output` on a cosine."""

    name = "careless"

    def rewrite(self, node):
        bytes(node.types[0].size)
        if getattr(node, "op", None) is Op.SIN:
            raise SystemExit
        return node if getattr(node, "op", None) is Op.COS else None


@attrs.frozen
class InPlace(GraphPass):
    name = "in-place"

    def run(self, graph, context):
        for value in graph.inputs:
            object.__setattr__(value.node, "fixed", not value.node.fixed)
        return graph


@attrs.frozen
class FewerBarriers(KernelPass):
    """It takes the barrier between zeroing and adding for a needless one."""

    name = "fewer-barriers"

    def run(self, kernel, context):
        def keep(statement):
            hazards = [hazard.name for _, hazard in getattr(statement, "reasons", ())]
            return () if "WRITE_AFTER_WRITE" in hazards else (statement,)

        return attrs.evolve(kernel, body=map_statements(kernel.body, keep))


def rewritten(kernel, rule):
    return attrs.evolve(kernel, body=map_statements(kernel.body, lambda s: [map_values(s, rule)]))


def with_sums_for_differences(kernel):
    return rewritten(
        kernel, lambda e: attrs.evolve(e, op=Op.ADD) if getattr(e, "op", None) is Op.SUB else e
    )


@attrs.frozen
class Peephole(KernelPass):
    name = "peephole"

    def run(self, kernel, context):
        return with_sums_for_differences(kernel)


@attrs.frozen
class FarLoads(KernelPass):
    name = "far-loads"

    def run(self, kernel, context):
        def move(e):
            if not isinstance(e, Load) or not e.access.indices:
                return e
            *outer, last = e.access.indices
            return Load(attrs.evolve(e.access, indices=(*outer, last + 2**44)))

        return rewritten(kernel, move)


@attrs.frozen
class EarlyLaunches(PlanPass):
    name = "early-launches"

    def run(self, plan, context):
        return attrs.evolve(plan, run=plan.run[::-1])


@attrs.frozen
class Subtractions(Scheduler):
    name = "subtractions"

    def refusal(self, group, traits):
        nodes = group.graph.nodes
        subtracts = any(getattr(node, "op", None) is Op.SUB for node in nodes)
        return None if subtracts and not (group.reductions or group.opaque) else "not mine"

    def candidates(self, group, traits):
        kernels = Schedule(group).lower(traits)
        yield [with_sums_for_differences(kernel) for kernel in kernels]


@attrs.frozen
class Touchy(Scheduler):
    name = "touchy"

    def refusal(self, group, traits):
        return group.opaque[0].name


def variant(name, emit):
    """A backend that is `cpu` but for how it emits a kernel."""

    def devices(self):
        original = select_device("cpu")
        cls = type(name, (type(original),), {"emit": lambda self, *given: emit(original, *given)})
        device = cls.__new__(cls)
        device.__dict__.update(vars(original), name=name)
        return [device]

    return type(name, (Backend,), {"name": name, "devices": devices})()


def by_label(device, kernel, names):
    """It names each kernel after its label."""
    source = device.emit(kernel, names)
    return attrs.evolve(
        source, name=kernel.label, text=source.text.replace(source.name, kernel.label)
    )


def without_barriers(device, kernel, names):
    """It spells a barrier as nothing."""
    body = map_statements(kernel.body, lambda s: () if isinstance(s, Barrier) else (s,))
    return device.emit(attrs.evolve(kernel, body=body), names)


def endless(device, kernel, names):
    source = device.emit(kernel, names)
    return attrs.evolve(source, text=source.text.replace("{\n", "{\nfor (;;);\n", 1))


@hook
def treadle_passes():
    graph = [Swap, ChannelsLast, ShareInputs, Tag, Careless, InPlace]
    return [*graph, FewerBarriers, Peephole, FarLoads, EarlyLaunches]


@hook
def treadle_schedulers():
    return [Subtractions, Touchy]


@hook
def treadle_backends():
    return [
        variant("labelled", by_label),
        variant("unbarred", without_barriers),
        variant("endless", endless),
    ]


@hook
def treadle_converters():
    return [
        Converter("numpy", "sinc", lambda trace, x: Sinc(trace.value(x)).output()),
        Converter("numpy", "i0", lambda trace, x: Tagged(trace.value(x), {"hot"}).output()),
        Converter("numpy", "unwrap", lambda trace, x: x.nothing),
    ]
