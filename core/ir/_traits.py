"""What passes and schedulers may know about a device. They never see a backend's name."""

import enum

import attrs

from treadle.ir._types import DType


class DeviceClass(enum.Enum):
    """Which family of schedules suits a device."""

    CPU = "cpu"
    GPU = "gpu"


@attrs.frozen(kw_only=True)
class Traits:
    """A device as the compiler sees it. Every field is part of the program key."""

    device_class: DeviceClass
    vector_bytes: int = 16
    vector_registers: int = 16
    max_threads: int = 256
    local_bytes: int = 32 * 1024
    shuffles: bool = False
    """Whether threads can exchange values in subgroups of `SUBGROUP`, with no local memory."""
    mma: tuple[DType, ...] = ()
    """The types that an `Mma` can multiply."""
    lacks: tuple[DType, ...] = ()
    """The types that its kernels cannot use."""

    def has(self, dtype: DType) -> bool:
        """Whether kernels can use a type. One that uses another is refused."""
        return dtype not in self.lacks

    def lanes(self, dtype: DType) -> int:
        """How many elements a vector holds, up to 16.

        A 16-bit float is computed four bytes wide, and on a GPU so is every narrow type.
        """
        least = 1 if self.device_class is DeviceClass.CPU else 4
        return max(1, min(16, self.vector_bytes // max(least, dtype.accumulator.itemsize)))
