"""Compile CUDA source to a cubin. This needs NVRTC, but no GPU and no driver."""

import contextlib
import struct
from typing import Any

from treadle import BackendError

# Not through `cupy.RawModule`, which would add -ftz=true and flush subnormals to zero.
OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings")
INSTALL = "In Treadle's folder, run: pip install '.[cuda]'"
INSTALL_12 = "uninstall cupy-cuda13x and, in Treadle's folder, run: pip install '.[cuda12]'"
_OLDEST_CUPY = 14
# Of an ELF64 header: where its tables of segments and sections start, and their rows and counts.
_ELF_TABLES = struct.Struct("<32x2Q6x4H")


def cupy() -> Any:
    try:
        import cupy as module
    except ImportError as error:
        raise BackendError(
            f"the cuda backend needs CuPy ({str(error).strip()[:200]}). {INSTALL}"
        ) from None
    if int(module.__version__.partition(".")[0]) < _OLDEST_CUPY:
        raise BackendError(
            f"the cuda backend needs CuPy {_OLDEST_CUPY}, not {module.__version__}. {INSTALL}"
        )
    return module


def version() -> str:
    nvrtc = cupy().cuda.nvrtc
    try:
        return ".".join(map(str, nvrtc.getVersion()))
    except (RuntimeError, OSError) as error:
        raise BackendError(f"NVRTC cannot be loaded ({str(error)[:200]}). {INSTALL}") from None


def capabilities() -> tuple[int, ...]:
    """Those that NVRTC can build for, such as 90 for sm_90."""
    version()  # which explains why NVRTC cannot be loaded
    return tuple(cupy().cuda.nvrtc.getSupportedArchs())


def _whole(cubin: bytes) -> bytes:
    """CuPy takes a cubin for a C string, and strips the zero that ends its last table."""
    segments, sections, *rows = _ELF_TABLES.unpack_from(cubin)
    segment_bytes, segment_count, section_bytes, section_count = rows
    ends = segments + segment_bytes * segment_count, sections + section_bytes * section_count
    return cubin.ljust(max(ends), b"\0")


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
        return _whole(nvrtc.getCUBIN(program))
