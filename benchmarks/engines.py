"""The engines, each behind two steps that are timed apart: its import, and loading a case."""

import functools
import importlib
import logging
from collections.abc import Callable

import numpy as np
from cases import (
    FAST,
    GENERAL,
    INDUCTOR,
    JAX,
    LIMIT,
    NUMBA,
    NUMBA_PARALLEL,
    NUMPY,
    ON_TORCH,
    ORT,
    TORCH,
    Case,
)

Call = Callable[[], object]

compiles: list[logging.LogRecord] = []
"""Treadle logs each graph that it optimises and each module that it builds."""


class WritingCall:
    """A call that changes some of its arguments, and gives them after its results."""

    def __init__(self, function: Callable, feeds: dict, writes: tuple[str, ...]) -> None:
        self._call = functools.partial(function, *feeds.values())
        self._written = [feeds[name] for name in writes]
        self._originals = [array.copy() for array in self._written]

    def __call__(self):
        return self._call(), self._written

    def restore(self) -> None:
        for array, original in zip(self._written, self._originals, strict=True):
            array[...] = original


def _bind(function: Callable, feeds: dict, writes: tuple[str, ...]) -> Call:
    if writes:
        return WritingCall(function, feeds, writes)
    return functools.partial(function, *feeds.values())


def import_engine(engine: str, case: Case) -> None:
    """What a user's script would import. Anything that the engine imports later is its load."""
    if engine in ON_TORCH:
        importlib.import_module("torch_modules").import_classes(*case.module)
    elif engine in (ORT, NUMPY):
        importlib.import_module(engine)
    elif engine in (NUMBA, NUMBA_PARALLEL):
        importlib.import_module("peers.on_numba")
    elif engine == JAX:
        importlib.import_module("peers.on_jax")
    elif engine != LIMIT:
        importlib.import_module("treadle")
        logging.getLogger("treadle").setLevel(logging.INFO)
        logging.getLogger("treadle").addFilter(compiles.append)


def load(engine: str, case: Case, threads: int, device: str) -> Call:
    """A call that runs the case and returns once it is done, with inputs already on the device."""
    if engine == NUMPY:
        return _bind(case.function, case.feeds, case.writes)
    if engine in (NUMBA, NUMBA_PARALLEL):
        from peers.on_numba import compiled

        function = compiled(case.function, parallel=engine == NUMBA_PARALLEL)
        return _bind(function, case.feeds, case.writes)
    if engine == JAX:
        from peers.on_jax import bound

        return bound(case.function.__name__, [*case.feeds.values()])
    if engine == ORT:
        return _onnxruntime(case, threads)
    if engine in ON_TORCH:
        return _torch(engine, case, threads, device)
    return _treadle(engine, case, threads)


def to_host(result) -> list[np.ndarray]:
    if result is None:
        return []
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, tuple | list):
        return [array for part in result for array in to_host(part)]
    if hasattr(result, "cpu"):  # torch
        return [result.cpu().numpy()]
    return [result.get() if hasattr(result, "get") else np.asarray(result)]


def _onnxruntime(case: Case, threads: int) -> Call:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(case.onnx, settings, ["CPUExecutionProvider"])
    run = functools.partial(session.run, None)
    if case.tokens:
        return functools.partial(_generate, run, case.feeds, case.tokens)
    return functools.partial(run, case.feeds)


def _torch(engine: str, case: Case, threads: int, device: str) -> Call:
    import torch
    import torch_modules

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False  # the comparison is in float32
    maker, *arguments = case.module
    module = getattr(torch_modules, maker)(*arguments).eval().to(device)
    if engine != TORCH:
        torch.compiler.reset()
        how = {"backend": "treadle", "options": {"strict": True}}
        if engine == INDUCTOR:
            # Dynamo reads this too, so it cannot be one of the backend's options.
            importlib.import_module("torch._inductor.config").freezing = case.frozen
            how = {"backend": "inductor"}
        module = torch.compile(module, fullgraph=True, dynamic=False, **how)
    call = functools.partial(module, *(torch.from_numpy(x).to(device) for x in case.feeds.values()))
    if device == "cpu":
        return call

    def synchronised():
        result = call()
        torch.cuda.synchronize()
        return result

    return synchronised


def _treadle(engine: str, case: Case, threads: int) -> Call:
    import treadle

    backend, feeds = engine.removesuffix(GENERAL).removesuffix(FAST), case.feeds
    if case.tokens:
        model = treadle.load(case.onnx, backend=backend, threads=threads, dynamic=True)
        kept = [info.name for info in model.outputs[1:]]

        def step(feeds):
            return model.run(feeds, keep_on_device=kept).values()

        return functools.partial(_generate, step, feeds, case.tokens)
    if backend.partition(":")[0] == "cuda":
        import cupy

        feeds = {k: cupy.asarray(x) if isinstance(x, np.ndarray) else x for k, x in feeds.items()}
    if case.function:
        function = treadle.jit(case.function, backend=backend, threads=threads)
        return _bind(function, feeds, case.writes)
    if not engine.endswith(GENERAL):
        pipeline = "fast" if engine.endswith(FAST) else "default"
        model = treadle.load(case.onnx, backend=backend, pipeline=pipeline, threads=threads)
        return functools.partial(model.run, feeds)
    if case.onnx not in _general:
        _general[case.onnx] = treadle.load(
            case.onnx, backend=backend, threads=threads, dynamic=True
        )
        _general[case.onnx].compile(case.first_feeds)
    model, before = _general[case.onnx], len(compiles)
    model.compile(feeds)
    if len(compiles) > before:
        raise RuntimeError("a new shape caused a compile")
    return functools.partial(model.run, feeds)


_general: dict = {}  # by file: a program for all shapes must outlive the case that made it


def _generate(step: Callable, feeds: dict, count: int) -> list[np.ndarray]:
    """Greedy decoding. Inputs are a token and the cache; outputs are logits and the new cache."""
    names, found = list(feeds), []
    for _ in range(count):
        logits, *cache = step(feeds)
        feeds = dict(zip(names, (logits[:, -1:].argmax(-1), *cache), strict=True))
        found.append(logits)
    return found
