"""The tests that every backend must pass. Unlike `treadle.testing`, this needs pytest."""

from typing import ClassVar

import pytest

_PARTS = ("_device", "_kernels", "_memory", "_numerics", "_programs", "_target", "_types")
pytest.register_assert_rewrite(*(f"{__name__}.{part}" for part in _PARTS))

from treadle._errors import InputError  # noqa: E402
from treadle.pipeline._config import PipelineSource  # noqa: E402
from treadle.runtime import Device  # noqa: E402
from treadle.testing.conformance._device import DeviceTests  # noqa: E402
from treadle.testing.conformance._kernels import KernelTests  # noqa: E402
from treadle.testing.conformance._memory import MemoryTests  # noqa: E402
from treadle.testing.conformance._numerics import NumericsTests  # noqa: E402
from treadle.testing.conformance._programs import ProgramTests  # noqa: E402
from treadle.testing.conformance._target import Target  # noqa: E402
from treadle.testing.conformance._types import TypeTests  # noqa: E402

__all__ = ["BackendSuite"]


class BackendSuite(TypeTests, NumericsTests, ProgramTests, KernelTests, MemoryTests, DeviceTests):
    """Subclass it under a name that starts with `Test`, and set `backend`."""

    backend: ClassVar[str]
    pipeline: ClassVar[PipelineSource | None] = None
    runs: ClassVar[bool] = True
    """False where the hardware is absent: kernels are then only built."""

    @pytest.fixture
    def target(self) -> Target:
        if not hasattr(self, "backend"):
            raise InputError(f"{type(self).__name__} must set 'backend' to the name of one")
        return Target(self.backend, self.pipeline, self.runs)

    @pytest.fixture
    def device(self, target: Target) -> Target:
        """The target, for a test that must run its kernels."""
        if not target.runs:
            pytest.skip("kernels are only built")
        return target

    @pytest.fixture
    def machine(self, device: Target) -> Device:
        """The `Device` itself, for a test that needs its memory and its launches."""
        if device.device.runs_graphs:
            pytest.skip("it evaluates graphs, and has no kernels or memory")
        return device.device
