"""The parts of the suite as one class, and the fixtures that they ask for."""

from typing import ClassVar

import pytest

from treadle import InputError
from treadle.pipeline._config import PipelineSource
from treadle.runtime import Device
from treadle.testing.conformance._control import ControlTests
from treadle.testing.conformance._device import DeviceTests
from treadle.testing.conformance._kernels import KernelTests
from treadle.testing.conformance._memory import MemoryTests
from treadle.testing.conformance._numerics import NumericsTests
from treadle.testing.conformance._programs import ProgramTests
from treadle.testing.conformance._target import Target
from treadle.testing.conformance._types import TypeTests


class BackendSuite(
    TypeTests, NumericsTests, ProgramTests, ControlTests, KernelTests, MemoryTests, DeviceTests
):
    """Subclass it under a name that starts with `Test`, and set `backend`."""

    backend: ClassVar[str]
    pipeline: ClassVar[PipelineSource | None] = None
    runs: ClassVar[bool] = True
    """False where the hardware is absent: kernels are then only built."""

    @pytest.fixture(name="target")
    def _target(self) -> Target:
        if not hasattr(self, "backend"):
            raise InputError(f"{type(self).__name__} must set 'backend' to the name of one")
        return Target(self.backend, self.pipeline, self.runs)

    @pytest.fixture(name="device")
    def _device(self, target: Target) -> Target:
        """The target, for a test that must run its kernels."""
        if not target.runs:
            pytest.skip("kernels are only built")
        return target

    @pytest.fixture(name="machine")
    def _machine(self, device: Target) -> Device:
        """The `Device` itself, for a test that needs its memory and its launches."""
        if device.device.runs_graphs:
            pytest.skip("it evaluates graphs, and has no kernels or memory")
        return device.device
