"""Compile a program afresh while listening to every step, and then time it."""

import collections
import contextlib
import time
from collections.abc import Iterator

import attrs

from treadle import BackendError
from treadle.explain._misses import CacheState, cache_state
from treadle.ir import Graph, HostCall, Kernel, Node
from treadle.pipeline._planning._regions import as_planned, walk_planned
from treadle.pipeline._runner import Event
from treadle.runtime._cache import read_entry
from treadle.runtime._compiling._compiler import Compiler, Request
from treadle.runtime._compiling._keys import Key, Uncacheable
from treadle.runtime._compiling._lowered import binary_key
from treadle.runtime._compiling._program import Program, module_source
from treadle.runtime._compiling._progress import Progress
from treadle.runtime._compiling._store import key_after_passes, likeliest_key, store
from treadle.runtime._running._loaded import Loaded
from treadle.runtime._running._timing import LaunchTime, Timing, time_launches
from treadle.runtime._writing._forms import as_it_runs
from treadle.schedule import Group

_TIMING_SECONDS = 3.0


@attrs.define
class Recording:
    """One compile. `graph` is what was planned, and `program` is None if nothing was."""

    cache: CacheState
    graph: Graph
    events: list[Event] = attrs.Factory(list)
    placed: dict[Node, tuple[Group, list[int]]] = attrs.Factory(dict)
    origins: list[Node] = attrs.Factory(list)
    """The node for each `origin` of a launch."""
    phases: dict[str, float] = attrs.Factory(dict)
    program: Program | None = None
    kernels: list[Kernel] = attrs.Factory(list)
    timing: Timing | str = "none was asked for"
    """The times, or why there are none."""

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.phases[name] = time.perf_counter() - start

    def place(self, node: Node, group: Group, kernels: list[int]) -> None:
        self.placed[node] = group, kernels
        self.origins.append(node)

    def launched(self) -> dict[Node, Graph]:
        """The nodes that have kernels, and the host calls, each with the graph or body it is in."""
        pairs = walk_planned(self.graph, self.placed)
        return {n: graph for n, graph in pairs if n in self.placed or isinstance(n, HostCall)}

    def times_by_node(self) -> dict[Node, list[LaunchTime]]:
        """For each node that has kernels in a call, the times of its launches."""
        times = collections.defaultdict(list)
        if self.program and isinstance(self.timing, Timing):
            for launch, one in zip(self.program.plan.launches, self.timing.launches, strict=True):
                if launch.origin is not None:
                    times[self.origins[launch.origin]].append(one)
        return dict(times)


def record(
    compiler: Compiler, request: Request, repeats: int, seconds: float = _TIMING_SECONDS
) -> Recording:
    """The program is left in the cache, as after a run."""
    request = as_it_runs(request, compiler.device)
    device, key = compiler.device, compiler.key(request.graph, request.overwritten)
    if device.runs_graphs or device.runs_ir:
        key = Uncacheable(f"{device.name} is an interpreter, and builds nothing")
    reader = request.weights.reader()
    if isinstance(key, Key):
        key = likeliest_key(key, reader.arrays)
    found = Recording(cache_state(key), request.graph)
    compiler = compiler.but(observe=found.events.append, placed=found.place)
    with Progress() as progress:
        with found.phase("graph passes"):
            found.graph = compiler._optimise(request, progress, reader)
        if device.runs_graphs:
            found.timing = f"{device.name} launches no kernels"
            return found
        with found.phase("kernels"):
            found.graph = as_planned(found.graph, compiler.runner.context)
            program, found.kernels = compiler._generate(found.graph, progress, request.overwritten)
        found.program = program
        if isinstance(key := key_after_passes(key, reader), Uncacheable):
            found.cache = cache_state(key)
        elif found.cache.status == "miss" and not store(key, program):
            reason = "a pass has added a host call that is not a global of its module"
            found.cache = cache_state(Uncacheable(reason))
        if not repeats:
            return found
        try:
            device.require_hardware()
        except BackendError as error:
            found.timing = str(error)
            return found
        if found.cache.status == "hit" and not _is_built(compiler, program):
            lack = "no binaries for this toolchain"
            found.cache = CacheState("hit", f"{found.cache.reason}, but {lack}")
        with found.phase("build"):
            functions = found.kernels if device.runs_ir else compiler._build(program, progress)
        progress.update("Timing kernels")
        loaded = Loaded(program, functions, device, compiler.threads)
        found.timing = time_launches(loaded, request, repeats, seconds)
    return found


def _is_built(compiler: Compiler, program: Program) -> bool:
    sources = (module_source([program.kernels[k].source for k in m]) for m in program.modules)
    return all(read_entry(binary_key(compiler.device, source)) for source in sources)
