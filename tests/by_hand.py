"""What several tests write by hand: a scheduler for their own kernels, and an intrinsic."""

import attrs
import numpy as np

import treadle
from treadle.ir import KernelBuilder
from treadle.pipeline import Scheduler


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


@treadle.intrinsic(lambda a, b: (a * b).sum(), np.ones(8, np.float32), np.ones(8, np.float32))
def dot8(k, a, b):
    y = k.output(a.dtype, ())
    pairs = [k.load(a[i]) * k.load(b[i]) + k.load(a[i + 4]) * k.load(b[i + 4]) for i in range(4)]
    k.store(y[()], (pairs[0] + pairs[1]) + (pairs[2] + pairs[3]))
    return y
