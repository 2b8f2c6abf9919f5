"""Run one case on Treadle and on its peer, and give their times and their scratch memory."""

import ctypes
import gc
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.special

import treadle
from operation_cases import Case
from operation_cases.calls import build
from operation_cases.summary import is_wasteful
from treadle.runtime._memory._pages import _pool

_SECONDS = 0.02  # of calls in a turn
_SAMPLE = 10**5  # elements of a result that are compared
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "complex64": 1e-4}


def _reset_peak(_=None) -> None:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


class _NumPy:
    def __init__(self, case: Case) -> None:
        names = {"np": np, "special": scipy.special}
        names["sliding_window_view"] = np.lib.stride_tricks.sliding_window_view
        self.function, self._arrays = build(
            case.text, np.dtype(case.dtype), case.shape, case.axis, names
        )

    def arguments(self, widen: bool = False) -> list:
        if widen:
            wide = {"f": np.float64, "c": np.complex128}
            return [a.astype(wide.get(a.dtype.kind, a.dtype)) for a in self._arrays]
        return [array.copy() for array in self._arrays]

    def compiled(self, backend: str) -> Callable:
        return treadle.jit(self.function, backend=backend)

    def sample(self, result) -> np.ndarray:
        result = np.asarray(result)
        return result.flat[:: result.size // _SAMPLE | 1]


class _Torch:
    def __init__(self, case: Case) -> None:
        import torch

        self._torch, self._dtype = torch, getattr(torch, case.dtype)
        dtype = np.dtype("float32" if case.dtype == "bfloat16" else case.dtype)
        names = {"torch": torch, "F": torch.nn.functional}
        self._forward, self._arrays = build(case.text, dtype, case.shape, case.axis, names)
        self._gradient = case.gradient
        self.function = self._with_gradient(self._forward)

    def _with_gradient(self, forward: Callable) -> Callable:
        kept = {}

        def step(*arguments):
            result = forward(*arguments)
            if result.dtype not in kept:
                ramp = self._torch.arange(result.numel()).reshape(result.shape) % 7 - 2
                kept[result.dtype] = ramp.to(result.dtype)
            wanted = [argument for argument in arguments if argument.requires_grad]
            return result.detach(), *self._torch.autograd.grad(result, wanted, kept[result.dtype])

        return step if self._gradient else forward

    def arguments(self, widen: bool = False) -> list:
        tensors = [self._torch.tensor(array) for array in self._arrays]
        for k, tensor in enumerate(tensors):
            if tensor.is_floating_point():
                tensor = tensor.to(self._dtype)
                tensors[k] = (tensor.double() if widen else tensor).requires_grad_(self._gradient)
        return tensors

    def compiled(self, backend: str) -> Callable:
        # Dynamo takes 32 MB for a moment, whatever it traces. Treadle allocates later.
        self._torch._dynamo.callback_handler.end_callbacks[:] = [_reset_peak]
        options = {"backend": backend, "strict": True}
        forward = self._torch.compile(
            self._forward, backend="treadle", dynamic=False, options=options
        )
        return self._with_gradient(forward)

    def sample(self, result) -> np.ndarray:
        result = result.reshape(-1)[:: result.numel() // _SAMPLE | 1]
        return (result.double() if result.is_floating_point() else result).numpy().copy()


def _listed(results) -> list:
    if results is None:
        return []
    is_many = isinstance(results, tuple | list)
    return [one for result in results for one in _listed(result)] if is_many else [results]


def _nbytes(arrays) -> int:
    return sum(getattr(array, "nbytes", 0) for array in _listed(arrays))


def _resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def _first_call(function: Callable, arguments: list) -> tuple[list, int]:
    """The results, and by how much more than them the resident memory grew at its peak."""
    gc.collect(1)
    _pool.free.clear()  # memory that the process has kept would hide what this call takes
    _reset_peak()
    before = _resident("VmRSS")
    results = _listed(function(*arguments))
    return results, max(_resident("VmHWM") - before - _nbytes(results), 0)


def _settle() -> None:
    """Wait for the other engine's idle threads to stop spinning."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.011)  # a running thread's time is counted only at the kernel's ticks
        if time.process_time() - before < 0.001:
            return


def _least_time(function: Callable, arguments: list, clock: Callable[[], float]) -> float:
    _settle()
    times: list[float] = []
    while not times or sum(times) < _SECONDS or (len(times) < 2 and times[0] < 5 * _SECONDS):
        start = clock()
        function(*arguments)
        times.append(clock() - start)
    return min(times)


def _distance(got: np.ndarray, expected: np.ndarray) -> float:
    if expected.dtype.kind not in "fc":
        return float((got != expected).any())
    got, expected = got.astype(np.complex128), expected.astype(np.complex128)
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return np.inf
    scale = max(abs(expected[finite]).max(initial=0), 1e-30)
    return np.nan_to_num(abs(got[finite] - expected[finite]).max(initial=0) / scale, nan=np.inf)


def _described(side: _NumPy | _Torch, results: list) -> list[tuple]:
    def type_of(result) -> tuple[str, tuple]:
        result = result if hasattr(result, "dtype") else np.asarray(result)
        return str(result.dtype).removeprefix("torch."), tuple(result.shape)

    return [(*type_of(result), side.sample(result)) for result in results]


def _check(side: _NumPy | _Torch, case: Case, ours: list[tuple], theirs: list[tuple]) -> None:
    """A result must be near the peer's, or else as near as that to the peer's result in float64."""
    if (types := [r[:2] for r in ours]) != (wanted := [r[:2] for r in theirs]):
        raise ValueError(f"the results are {types}, and the peer's are {wanted}")
    for k, ((dtype, _, got), (_, _, expected)) in enumerate(zip(ours, theirs, strict=True)):
        tolerance = max(_TOLERANCES.get(dtype, 1e-9), _TOLERANCES.get(case.dtype, 1e-9))
        if _distance(got, expected) > tolerance:
            wide = side.arguments(widen=True)
            exact = side.sample((_listed(side.function(*wide)) or wide)[k])
            error, peer_error = _distance(got, exact), _distance(expected, exact)
            if error > max(tolerance, peer_error) or error == np.inf:
                raise ValueError(
                    f"result {k} is off by {error:.1e}, the peer's by {peer_error:.1e}"
                )


def _side(case: Case) -> _NumPy | _Torch:
    warnings.simplefilter("ignore")
    return _NumPy(case) if case.peer == "numpy" else _Torch(case)


def prepare(case: Case, backend: str) -> dict:
    """Compile a case into the cache."""
    side = _side(case)
    function, arguments = side.compiled(backend), side.arguments()
    start = time.perf_counter()
    function(*arguments)
    return {"first_call": time.perf_counter() - start}


def measure(case: Case, backend: str, cpu_time: bool) -> dict:
    side, clock = _side(case), time.thread_time if cpu_time else time.perf_counter
    calls = {"": (side.compiled(backend), side.arguments())}
    calls["peer_"] = side.function, side.arguments()
    record, samples = {}, []
    for prefix, (function, arguments) in calls.items():
        results, record[prefix + "scratch"] = _first_call(function, arguments)
        record["bytes"] = _nbytes(arguments) + _nbytes(results)
        samples.append(_described(side, results or arguments))  # if it only writes to those
        del results
    _check(side, case, *samples)
    if is_wasteful(record):  # or else the call imported modules or ran the compiler
        calls[""] = _side(case).compiled(backend), side.arguments()
        record["scratch"] = _first_call(*calls[""])[1]
    for turn in range(3):  # a disturbance seldom lasts, so a poor ratio is measured again
        for prefix, call in calls.items():
            seconds = _least_time(*call, clock)
            record[prefix + "time"] = min(seconds, record.get(prefix + "time", seconds))
        if record["time"] < (1.0, 1.4, 0)[turn] * record["peer_time"]:
            break
    return record
