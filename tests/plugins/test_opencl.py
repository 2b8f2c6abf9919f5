import types
import warnings

import pyopencl as cl
import pytest

from treadle import BackendError
from treadle.plugins.opencl._backend import _search, _working_devices
from treadle.plugins.opencl._device import _quiet_compiler

pytestmark = pytest.mark.backend("opencl")


def test_a_device_that_cannot_build_does_not_hide_the_next(monkeypatch, cache):
    handle = _working_devices()[0].handle
    platform = types.SimpleNamespace(name="two devices", get_devices=lambda: [handle, handle])
    built = []

    def build(device, source):
        built.append(device)
        if len(built) == 1:
            raise BackendError("no compiler")
        return b"binary"

    monkeypatch.setattr("pyopencl.get_platforms", lambda: [platform])
    monkeypatch.setattr("treadle.plugins.opencl._device.OpenCLDevice.build", build)
    (device,) = _search.__wrapped__()
    assert device is built[1]


def test_builds_that_overlap_stay_quiet_and_leave_the_filters_as_they_were(recwarn):
    before, first, second = list(warnings.filters), _quiet_compiler(), _quiet_compiler()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        warnings.warn("a build log", cl.CompilerWarning, stacklevel=1)
    assert not recwarn.list
    assert warnings.filters == before
