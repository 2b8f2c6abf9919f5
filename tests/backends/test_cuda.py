import numpy as np
import pytest
from targets import normal, softmax

import treadle

pytestmark = pytest.mark.backend("cuda")


def test_lower_gives_source_and_cubin_with_no_gpu():
    (kernel,) = treadle.jit(softmax, backend="cuda").lower(normal(64, 1024)).kernels
    assert "__global__" in kernel.source
    assert "__syncthreads();  // local_0: read after write" in kernel.source
    assert kernel.name.encode() in kernel.binary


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
