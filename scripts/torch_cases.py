"""Run PyTorch's OpInfo database through `torch.compile` with `strict`, and count the outcomes.

An op has the worst outcome of its samples. Any wrong value, crash or hang fails the run. The figure
in docs/torch.md changes only after a run of all ops with the default settings.
"""

import argparse
import collections
import copy
import gc
import json
import multiprocessing
import random
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._dynamo.utils import counters
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves, tree_map_only

import treadle

DOCS = Path(__file__).resolve().parent.parent / "docs" / "torch.md"
HEADING = "### Results\n"
# From the best to the worst.
KINDS = ("untraced", "passed", "random", "rounding", "refused", "wrong", "crashed")
COMPILED = ("passed", "random", "rounding")


class Settings(NamedTuple):
    backend: str = "cpu"
    dtype: str = "float32"
    samples: int = 2
    seed: int = 0
    gradients: bool = False


def database() -> dict[str, Any]:
    """Each OpInfo, by name. The import takes seconds, and needs the package `expecttest`."""
    from torch.testing._internal import common_methods_invocations as invocations

    # Dynamo cannot trace this wrapper of random ops, so `_results` sets the seed instead.
    invocations.wrapper_set_seed = lambda op, *arguments, **keywords: op(*arguments, **keywords)
    return {op.full_name: op for op in invocations.op_db}


def _tolerances(op: Any, dtype: torch.dtype) -> tuple[float, float]:
    """torch's default `rtol` and `atol`, or the widest that the OpInfo sets for a test on a CPU."""
    rtol, atol = default_tolerances(dtype)
    for entry in op.decorators:
        if getattr(entry, "device_type", None) not in (None, "cpu"):
            continue
        for decorator in getattr(entry, "decorators", [entry]):
            if type(decorator).__name__ == "precisionOverride":
                atol = max(atol, decorator.d.get(dtype, 0))
            elif type(decorator).__name__ == "toleranceOverride" and dtype in decorator.d:
                rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
    return rtol, atol


def _copied(x: torch.Tensor) -> torch.Tensor:
    """Unlike a clone, it is stored as `x` is."""
    return copy.deepcopy(x.detach()).requires_grad_(x.requires_grad)


def _results(function: Callable[..., Any], given: Any) -> tuple[list[Any], bool]:
    """The results, any gradients and the arguments afterwards, and whether it drew numbers."""
    given = tree_map_only(torch.Tensor, _copied, given)
    state = torch.default_generator.manual_seed(0).get_state()
    results = tree_leaves(function(*given))
    has_drawn = not torch.equal(state, torch.get_rng_state())
    tensors = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor)]
    if outputs := [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]:
        torch.default_generator.manual_seed(1)
        weights = [torch.randn(y.shape).to(y.dtype) for y in outputs]
        inputs = [x for x in tensors if x.requires_grad]
        results += torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
    return results + tensors, has_drawn


def _types(results: Sequence[Any]) -> list[Any]:
    return [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else type(x) for x in results]


def _mismatch(op: Any, expected: Any, got: Any) -> str:
    if not isinstance(expected, torch.Tensor):
        return "" if expected == got or expected != expected else f"{got} is not {expected}"
    rtol, atol = _tolerances(op, expected.dtype)
    try:
        torch.testing.assert_close(got, expected, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def _widened(x: torch.Tensor) -> torch.Tensor:
    if not (x.is_floating_point() or x.is_complex()):
        return x
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float64))
    return wide.requires_grad_(x.requires_grad)


def _is_rounding(op: Any, expected: Any, got: Any, exact: Any) -> bool:
    """Whether `got` matches the result in float64, or is at most twice as far from it as eager."""
    if not isinstance(got, torch.Tensor) or got.dtype == exact.dtype:
        return False
    if not _mismatch(op, exact.to(got.dtype), got):
        return True
    ours, theirs = (torch.where(x == exact, 0, (x - exact).abs()).max() for x in (got, expected))
    return bool(ours <= 2 * theirs < torch.inf)


def _failure(error: Exception, call: Callable[..., Any], given: Any) -> tuple[str, str]:
    """An error is Treadle's unless torch's own tracing backend fails too."""
    cause = error.inner_exception if isinstance(error, BackendCompilerFailed) else error
    if isinstance(cause, treadle.UnsupportedError):
        return "refused", re.sub(r"^Treadle cannot compile |\. Without the .*", "", str(cause))
    reason = f"{type(cause).__name__}: {' '.join(str(cause).split())}"
    torch.compiler.reset()
    try:
        _results(torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=False), given)
    except Exception as other:
        if isinstance(other, TorchDynamoException) or type(other) is type(error):
            return "untraced", reason
    return "crashed", reason


def sample_outcome(op: Any, given: Any, backend: str) -> tuple[str, str]:
    """One of `KINDS` and the reason, for a pair of arguments and keywords.

    `random` means that the values are drawn or uninitialised, so only their types can be compared.
    `rounding` means that they miss the tolerance, but are about as accurate as eager torch's.
    """
    function = op.op

    def call(arguments: Any, keywords: Any) -> Any:
        return function(*arguments, **keywords)

    try:
        expected, has_drawn = _results(call, given)
    except Exception as error:
        return "untraced", f"eager torch fails: {error}"
    torch.compiler.reset()
    counters.clear()
    options = {"strict": True, "backend": backend}
    try:
        compiled = torch.compile(
            call, backend="treadle", options=options, fullgraph=True, dynamic=False
        )
        got, _ = _results(compiled, given)
    except Exception as error:
        return _failure(error, call, given)
    if not counters["stats"]["unique_graphs"]:
        return "untraced", "Dynamo found no op"
    if _types(got) != _types(expected):
        return "wrong", f"it gives {_types(got)}, and not {_types(expected)}"
    if op.has_nondeterministic_output:
        return "random", ""
    reasons = [_mismatch(op, *pair) for pair in zip(expected, got, strict=True)]
    if not (reason := next(filter(None, reasons), "")):
        return "passed", ""
    if has_drawn:
        return "random", reason
    try:
        exact, _ = _results(call, tree_map_only(torch.Tensor, _widened, given))
    except Exception:  # the op has no float64 form
        return "wrong", reason
    sides = zip(reasons, expected, got, exact, strict=True)
    is_excused = all(_is_rounding(op, *values) for missed, *values in sides if missed)
    return "rounding" if is_excused else "wrong", reason


def outcome(op: Any, settings: Settings) -> tuple[str, str]:
    """The worst outcome among the op's chosen samples."""
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(settings.seed)
    # `sample_inputs` gives the same, but first spends long looking for a test on the stack.
    samples = list(
        op.sample_inputs_func(op, "cpu", getattr(torch, settings.dtype), settings.gradients)
    )
    numbers = list(range(len(samples)))
    random.Random(f"{op.full_name} {settings.seed}").shuffle(numbers)
    outcomes = []
    for k in sorted(numbers[: settings.samples or None]):
        given = (samples[k].input, *samples[k].args), samples[k].kwargs
        kind, reason = sample_outcome(op, given, settings.backend)
        outcomes.append((kind, reason and f"sample {k}: {reason[:400]}"))
    return max(outcomes, key=lambda pair: KINDS.index(pair[0]), default=("untraced", "no sample"))


def _serve(run: Callable[[str], tuple[str, str]], pipe: Connection) -> None:
    while True:
        pipe.send(run(pipe.recv()))


def in_workers(
    run: Callable[[str], tuple[str, str]], names: Sequence[str], jobs: int, patience: float
) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each name with its outcome. A worker that dies, or takes too long, is replaced."""
    context, pending = multiprocessing.get_context("fork"), collections.deque(names)
    busy: dict[Any, tuple[Any, str, float]] = {}  # by pipe: the worker, its op and its deadline
    idle: list[tuple[Any, Any]] = []
    while pending or busy:
        while pending and len(busy) < jobs:
            if not idle:
                ours, theirs = context.Pipe()
                idle.append((ours, context.Process(target=_serve, args=(run, theirs), daemon=True)))
                idle[0][1].start()
                theirs.close()
            (pipe, worker), name = idle.pop(), pending.popleft()
            pipe.send(name)
            busy[pipe] = worker, name, time.monotonic() + patience
        ready = wait(busy, min(deadline for *_, deadline in busy.values()) - time.monotonic())
        for pipe in [p for p in busy if p in ready or busy[p][2] <= time.monotonic()]:
            worker, name, _ = busy.pop(pipe)
            try:
                result = pipe.recv() if pipe in ready else None
            except EOFError:
                result = None
            if result:
                idle.append((pipe, worker))
            else:
                worker.kill()
                worker.join()
                result = "crashed", "its process died" if pipe in ready else "it took too long"
            yield name, result
    for _, worker in idle:
        worker.kill()
        worker.join()


def summary(outcomes: dict[str, Sequence[str]], settings: Settings) -> str:
    counts = collections.Counter(kind for kind, _ in outcomes.values())
    traced, compiled = len(outcomes) - counts["untraced"], sum(counts[kind] for kind in COMPILED)
    return (
        f"Of {len(outcomes)} {settings.dtype} ops of torch {torch.__version__.partition('+')[0]},"
        f" Dynamo traces {traced}. On `{settings.backend}`, {compiled} of those compile"
        f" ({compiled / max(traced, 1):.1%}).\n"
        f"Passed: {counts['passed']}. Random: {counts['random']}. Rounding: {counts['rounding']}."
        f" Refused: {counts['refused']}. Wrong: {counts['wrong']}. Crashed: {counts['crashed']}."
    )


def _parser() -> argparse.ArgumentParser:
    parser, default = argparse.ArgumentParser(description=__doc__), Settings()
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="run only the names that match")
    add("--backend", default=default.backend)
    add("--dtype", default=default.dtype, choices=[dtype.value for dtype in treadle.ir.DType])
    add("--samples", type=int, default=default.samples, help="how many of each op's, or 0 for all")
    add("--seed", type=int, default=default.seed, help="it chooses the samples")
    add("--gradients", action="store_true", help="compile and compare the gradients too")
    add("--jobs", type=int, default=1, help="how many processes run ops")
    add("--timeout", type=float, default=600, help="the seconds that one op may take")
    add("--results", type=Path, help="keep outcomes in this file, and skip ops that it has as good")
    add("--verbose", action="store_true", help="say why each op did not pass")
    return parser


def main() -> int:
    arguments = (parser := _parser()).parse_args()
    settings = Settings(*(getattr(arguments, name) for name in Settings._fields))
    if arguments.jobs < 1 or settings.samples < 0:
        parser.error("--jobs must be at least 1, and --samples at least 0")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # the samples are small, and OpenMP's threads do not survive a fork
    ops, dtype = database(), getattr(torch, settings.dtype)
    names = [
        name
        for name, op in ops.items()
        if re.search(arguments.pattern, name)
        and op.supports_dtype(dtype, "cpu")
        and (not settings.gradients or dtype in op.supported_backward_dtypes("cpu"))
    ]
    if not names:
        parser.error(f"no {settings.dtype} op matches {arguments.pattern!r}")
    file = arguments.results
    kept = json.loads(file.read_text()) if file and file.exists() else {}
    known = kept.setdefault(repr(settings), {})
    due = [n for n in names if n not in known or known[n][0] not in ("untraced", *COMPILED)]
    gc.freeze()  # Dynamo collects garbage often, which would visit all of the database
    for name, (kind, reason) in in_workers(
        lambda name: outcome(ops[name], settings), due, arguments.jobs, arguments.timeout
    ):
        known[name] = kind, reason
        if kind in ("wrong", "crashed") or (reason and arguments.verbose):
            print(f"{name}: {kind}: {reason}", flush=True)
        if file:
            file.write_text(json.dumps(kept, indent=1))
    outcomes = {name: known[name] for name in names}
    print(text := summary(outcomes, settings))
    if settings == Settings() and not arguments.pattern:
        refused = ", ".join(f"`{name}`" for name in sorted(names) if known[name][0] == "refused")
        manual = DOCS.read_text().partition(HEADING)[0]
        DOCS.write_text(f"{manual}{HEADING}\n{text}\n\nRefused in some sample: {refused}.\n")
    return 1 if any(kind in ("wrong", "crashed") for kind, _ in outcomes.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
