"""Walk a transposed array in square blocks, so that each cache line is used before it goes."""

from collections.abc import Iterator

import attrs

from treadle.ir import DeviceClass, Traits, stride
from treadle.pipeline import Candidate, Scheduler, hook
from treadle.schedule import Bind, Group, Reorder, Schedule, Split, Vectorize

TREADLE_API = 1


@attrs.frozen
class CacheBlocks(Scheduler):
    """Elementwise ops that read along one axis and write along another, a block at a time."""

    name = "cache-blocks"

    side: int = attrs.field(default=16, validator=attrs.validators.gt(1))
    """The side of a block. Sixteen float32 elements fill a cache line."""

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if traits.device_class is not DeviceClass.CPU:
            return "the device is not a CPU"
        if group.opaque or len(group.domains) > 1:
            return "it is not elementwise ops of one shape"
        return None if _read_axis(group) else "it reads nothing transposed"

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        read, written = _read_axis(group), group.domains[0].kept[-1]
        outer = [axis for axis in group.domains[0].kept if axis not in (read, written)]
        yield Schedule(group, self.name).apply(
            Split("out", read, self.side, "band", "row"),
            Split("out", written, self.side, "block", "column"),
            Split("out", "column", group.lanes(traits), "step", "lane"),
            Reorder("out", [*outer, "band", "block", "row", "step", "lane"]),
            Vectorize("out", "lane"),
            *(Bind("out", axis, "group") for axis in [*outer, "band"]),
        )


def _read_axis(group: Group) -> str | None:
    """The axis along which some input is contiguous, if the innermost loop jumps through it."""
    (domain,) = group.domains
    for offset in group.offsets(domain):
        strides = [stride(offset, domain.axes[axis]) for axis in domain.kept]
        if 1 in strides and strides[-1] not in (-1, 0, 1):
            return domain.kept[strides.index(1)]
    return None


@hook
def treadle_schedulers() -> list[type[Scheduler]]:
    return [CacheBlocks]
