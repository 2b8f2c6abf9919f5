"""Compile CUDA source to a cubin. This needs NVRTC, but no GPU and no driver."""

import contextlib
from typing import Any

from treadle import BackendError

# Not through `cupy.RawModule`, which would add -ftz=true and flush subnormals to zero.
OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings")
INSTALL = "In Treadle's folder, run: pip install '.[cuda]'"


def cupy() -> Any:
    try:
        import cupy as module
    except ImportError as error:
        raise BackendError(
            f"the cuda backend needs CuPy ({str(error).strip()[:200]}). {INSTALL}"
        ) from None
    return module


def version() -> str:
    nvrtc = cupy().cuda.nvrtc
    try:
        return ".".join(map(str, nvrtc.getVersion()))
    except (RuntimeError, OSError) as error:
        raise BackendError(f"NVRTC cannot be loaded ({str(error)[:200]}). {INSTALL}") from None


def compile_cubin(source: str, architecture: str) -> bytes:
    release, nvrtc = version(), cupy().cuda.nvrtc
    with contextlib.ExitStack() as cleanup:
        program = nvrtc.createProgram(source, "treadle.cu", [], [])
        cleanup.callback(nvrtc.destroyProgram, program)
        try:
            nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}", *OPTIONS])
        except nvrtc.NVRTCError:
            log = nvrtc.getProgramLog(program)[:4000]
            raise BackendError(f"NVRTC {release} failed for {architecture}:\n{log}") from None
        return bytes(nvrtc.getCUBIN(program))
