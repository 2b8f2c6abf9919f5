import struct

import cuda_driver
import numpy as np
import pytest
from targets import normal, softmax

import treadle
from treadle.plugins.cuda import _nvrtc, _spread
from treadle.runtime._selection import select_device

pytestmark = pytest.mark.backend("cuda")


def test_lower_gives_source_and_cubin_with_no_gpu():
    (kernel,) = treadle.jit(softmax, backend="cuda").lower(normal(64, 1024)).kernels
    assert "__global__" in kernel.source
    assert "__syncthreads();  // local_0: read after write" in kernel.source
    assert kernel.name.encode() in kernel.binary


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_a_cubin_is_a_whole_elf_file(architecture):
    compiled = treadle.jit(np.negative, backend=f"cuda:{architecture}")
    cubin = compiled.lower(normal(3)).kernels[0].binary
    segments, sections = struct.unpack_from("<2Q", cubin, 0x20)
    (segment_count,), (section_count,) = (struct.unpack_from("<H", cubin, k) for k in (0x38, 0x3C))
    assert len(cubin) == max(segments + 56 * segment_count, sections + 64 * section_count)


def test_the_kernel_that_writes_to_arguments_needs_no_header():
    assert b"spread" in _nvrtc.compile_cubin(_spread._KERNEL.replace("UNIT", "short"), "sm_80")


@pytest.mark.slow
def test_a_gpu_that_nvrtc_cannot_build_for_is_passed_over(monkeypatch):
    with cuda_driver.listing(monkeypatch, {"K80": 37, "V100": 70, "H100": 90, "Next": 990}):
        monkeypatch.setattr(_nvrtc, "capabilities", lambda: (75, 80, 90))
        assert [d.name for d in treadle.devices() if d.name.startswith("cuda:")] == ["cuda:2"]
        for choice in ("gpu", "cuda", "cuda:2", "cuda:h100"):
            assert select_device(choice).description == "H100 (sm_90)"
        for number, fix in ((0, "too old"), (1, "V100.*cuda12"), (3, "Upgrade"), (4, "no device")):
            with pytest.raises(treadle.BackendError, match=fix):
                select_device(f"cuda:{number}")


def test_a_machine_with_only_an_old_gpu_is_told_so(monkeypatch):
    with cuda_driver.listing(monkeypatch, {"K80": 37}):
        compiled = treadle.jit(np.negative, backend="cuda")
        with pytest.raises(treadle.BackendError, match=r"cannot build for cuda:0, K80 \(sm_37\)"):
            compiled(normal(3))


@pytest.mark.parametrize(
    ("version", "message"),
    [(0, "no CUDA GPU"), (11080, "runs CUDA 11.8, .* driver$"), (12040, "CUDA 12.4, .*cuda12")],
)
def test_an_old_driver_is_told_from_a_missing_one(monkeypatch, version, message):
    def refuse():
        raise runtime.CUDARuntimeError(35)  # cudaErrorInsufficientDriver

    runtime = _nvrtc.cupy().cuda.runtime
    with cuda_driver.listing(monkeypatch, {}):
        monkeypatch.setattr(runtime, "getDeviceCount", refuse)
        monkeypatch.setattr(runtime, "driverGetVersion", lambda: version)
        with pytest.raises(treadle.BackendError, match=message):
            treadle.jit(np.negative, backend="cuda")(normal(3))


def test_an_old_cupy_is_refused(monkeypatch):
    monkeypatch.setattr("cupy.__version__", "13.6.0")
    with pytest.raises(treadle.BackendError, match=r"needs CuPy 14, not 13\.6\.0"):
        _ = treadle.jit(np.negative, backend="cuda:sm_80").lower(normal(3)).kernels[0].binary


def test_running_on_hardware_that_is_not_here_is_a_clear_error():
    present = any(device.name.startswith("cuda:") for device in treadle.devices())
    with pytest.raises(
        treadle.BackendError, match="no GPU here is" if present else "no CUDA GPU is available"
    ):
        treadle.jit(np.exp, backend="cuda:sm_12" if present else "cuda")(normal(3))


def test_nvrtc_refusing_is_a_clear_error():
    with pytest.raises(treadle.BackendError, match="failed for sm_12"):
        _ = treadle.jit(np.exp, backend="cuda:sm_12").lower(normal(3)).kernels[0].binary


def test_indices_widen_when_their_range_needs_it():
    def source(length):
        return (
            treadle.jit(np.negative, backend="cuda")
            .lower(np.broadcast_to(np.int8(1), length))
            .kernels[0]
            .source
        )

    assert "const int group" in source(2**30)
    assert "const long long group" in source(2**31 + 5)
