import types

import pytest

from treadle import BackendError
from treadle.plugins.opencl._backend import _search, _working_devices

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
