"""Take a graph all the way to something that runs, through the memory and disk caches."""

import copy
import functools
import logging
import os
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from treadle._collector import collector_paused
from treadle._errors import BackendError, InputError, IRError
from treadle._forks import delays_forks
from treadle.ir import (
    Array,
    Graph,
    Kernel,
    KernelCall,
    NameSupply,
    Node,
    evaluate_index,
    nested_nodes,
    sizes_in,
    takes_error_word,
)
from treadle.ir._indices._memo import note_compile
from treadle.pipeline._config import Pipeline, PipelineSource, load_pipeline
from treadle.pipeline._planning._planner import plan_graph
from treadle.pipeline._registry import Entry, digest
from treadle.pipeline._runner import Event, Runner, blaming
from treadle.pipeline._weight_reader import WeightReader
from treadle.runtime._compiling._keys import Key, Uncacheable, program_key
from treadle.runtime._compiling._lowered import Lowered, LoweredKernel
from treadle.runtime._compiling._modules import Builder, Modules
from treadle.runtime._compiling._parallel import run_jobs
from treadle.runtime._compiling._program import Code, Program, module_source
from treadle.runtime._compiling._progress import Progress
from treadle.runtime._compiling._store import key_after_passes, load_program
from treadle.runtime._compiling._tuning_file import find_tuning
from treadle.runtime._device import Device
from treadle.runtime._memory._arrays import Argument, DeviceArray
from treadle.runtime._memory._layouts import Layouts
from treadle.runtime._running._executable import Executable, InPlace
from treadle.runtime._running._loaded import Loaded
from treadle.runtime._running._weights import Weights
from treadle.runtime._selection import available_cores, select_backend, select_threads
from treadle.runtime._shortage import MOST_BYTES, reports_shortage, shortage
from treadle.schedule import Group


class Runnable(Protocol):
    def __call__(
        self, arguments: Sequence[Argument], sizes: tuple[int, ...], kept: Container[int] = ()
    ) -> list[Any]:
        """The outputs. Those at the positions in `kept` stay on the device."""


_log = logging.getLogger("treadle")
_MODULES = 8  # more would spend their time starting compilers and parsing the same prelude


@attrs.frozen
class Request:
    """A graph, its weights, and the arguments and sizes of the call that asks for it."""

    graph: Graph
    weights: Weights
    arguments: Sequence[Argument]
    sizes: tuple[int, ...]
    writes: Mapping[int, int] = attrs.field(factory=dict, kw_only=True)
    """As for `treadle.compile`. A compiler ignores it, so tools get every output as a new array."""
    in_place: InPlace | None = attrs.field(default=None, kw_only=True)

    @property
    def overwritten(self) -> tuple[int, ...]:
        """The inputs whose memory takes the graph's last outputs."""
        return self.in_place.inputs if self.in_place else ()

    def spare_arguments(self) -> list[Argument]:
        """The arguments, with a copy of each one that the program overwrites."""
        positions = (k for k in range(len(self.graph.inputs)) if k not in self.weights.arrays)
        pairs = zip(positions, self.arguments, strict=True)
        return [np.array(array) if k in self.overwritten else array for k, array in pairs]

    def inputs(self) -> list[Array]:
        """An array on the host for each input of the graph, weights included."""
        supply, fixed = iter(self.arguments), self.weights.arrays
        return [
            np.asarray(fixed[k][1] if k in fixed else next(supply), value.dtype.numpy)
            for k, value in enumerate(self.graph.inputs)
        ]

    def evaluate(self, graph: Graph) -> list[Array]:
        results = graph.evaluate(self.inputs(), dict(zip(graph.sizes, self.sizes, strict=True)))
        return [np.array(result, order="C") for result in results]


def _interpreter(graph: Graph, weights: Weights, device: Device) -> Runnable:
    @reports_shortage
    def run(
        arguments: Sequence[Argument], sizes: tuple[int, ...], kept: Container[int] = ()
    ) -> list[Any]:
        results = enumerate(Request(graph, weights, arguments, sizes).evaluate(graph))
        return [DeviceArray(device, r.shape, r.dtype, r) if k in kept else r for k, r in results]

    return run


def _backend(
    backend: str | None, pipeline: Pipeline | None, home: str | None
) -> tuple[Entry, Device]:
    """An argument beats the environment, then the pipeline, then where the arrays live."""
    if backend is not None:
        origin, (entry, device) = "backend", select_backend(backend)
    elif backend := os.environ.get("TREADLE_BACKEND"):
        origin, (entry, device) = "TREADLE_BACKEND", select_backend(backend)
    elif pipeline is not None and pipeline.backend:
        try:
            origin, (entry, device) = "the pipeline", select_backend(pipeline.backend)
        except BackendError as error:
            raise BackendError(f"{pipeline.backend_place}: {error}") from None
    else:
        return select_backend(home or "treadle/cpu")
    if home is None or home == device.name:
        return entry, device
    if (hardware := home.partition("@")[0]) != device.name:
        raise InputError(
            f"the arrays are on {hardware}, but {origin} chooses {device.name}. Choose"
            f" {hardware!r} or no backend, or bring the arrays to the host first."
        )
    return select_backend(home)


class Compiler:
    """A device, a pipeline and a thread count."""

    @delays_forks
    def __init__(
        self,
        backend: str | None,
        pipeline: PipelineSource | Pipeline | None,
        threads: int | None,
        home: str | None = None,
    ) -> None:
        chosen = pipeline if isinstance(pipeline, Pipeline | None) else load_pipeline(pipeline)
        self.threads = select_threads(threads)
        self._choices = backend, chosen
        self._settle(home)

    @delays_forks
    def at(self, home: str) -> "Compiler":
        """One with the same options, for arrays that live on that device."""
        other = copy.copy(self)
        other._settle(home)
        return other

    def _settle(self, home: str | None) -> None:
        backend, chosen = self._choices
        self.backend, self.device = _backend(backend, chosen, home)
        chosen = chosen or load_pipeline(self.device.default_pipeline)
        traits = self.device.traits
        if chosen.device_class not in (None, traits.device_class):
            traits = attrs.evolve(traits, device_class=chosen.device_class, vector_bytes=16)
        self.runner = Runner(chosen, traits, tuning=find_tuning(chosen, self.device))

    def but(self, *, device: Device | None = None, **changes: Any) -> "Compiler":
        """A copy with these fields of its runner changed. Another device keeps the same traits."""
        other = copy.copy(self)
        other.device, other.runner = device or self.device, attrs.evolve(self.runner, **changes)
        return other

    def key(self, graph: Graph, overwritten: tuple[int, ...] = ()) -> Key | Uncacheable:
        return program_key(graph, self.runner, self.device, overwritten)

    @collector_paused
    def lower(self, request: Request) -> Lowered:
        note_compile()
        found, reader = self.key(request.graph, request.overwritten), request.weights.reader()
        with Progress() as progress:
            graph = self._optimise(request, progress, reader)
            key = found.text if isinstance(found := key_after_passes(found, reader), Key) else None
            if self.device.runs_graphs:
                return Lowered(graph, (), None, key)
            listening, tuned = self._noting_winners()
            program, kernels = listening._generate(graph, progress, request.overwritten)
        sources = [code.source for code in program.kernels]
        lowered = (
            LoweredKernel(source.name, module_source([source]), kernel, self.device, tuned.get(k))
            for k, (source, kernel) in enumerate(zip(sources, kernels, strict=True))
        )
        return Lowered(graph, tuple(lowered), program.plan, key)

    def _noting_winners(self) -> tuple["Compiler", dict[int, str]]:
        """A copy, and the table in which it will name the stored winner behind each kernel."""
        groups: dict[object, str] = {}
        kernels: dict[int, str] = {}

        def observe(event: Event) -> None:
            if event.tuned:
                groups[event.before] = event.tuned
            self.runner.observe(event)

        def placed(node: Node, group: Group, numbers: list[int]) -> None:
            if group in groups:
                kernels.update(dict.fromkeys(numbers, groups[group]))
            self.runner.placed(node, group, numbers)

        return self.but(observe=observe, placed=placed) if self.runner.tuning else self, kernels

    def compile(self, request: Request) -> Runnable:
        self.device.require_hardware()
        note_compile()
        sizes = dict(zip(request.graph.sizes, request.sizes, strict=True))
        for value in request.graph.outputs:
            if not sizes_in(value.type.size) <= sizes.keys():
                continue  # the data decides it
            nbytes = evaluate_index(value.type.size, sizes) * value.dtype.itemsize
            if nbytes > MOST_BYTES:
                raise shortage(self.device.name, nbytes)
        if self.runner.tuning:
            self.runner.tuning.warn_if_foreign(self.runner.traits)
        weights, in_place = request.weights, request.in_place
        if self.device.runs_graphs:
            with Progress() as progress:
                return _interpreter(self._optimise(request, progress), weights, self.device)

        def build(graph: Graph, arguments: Sequence[Argument], sizes: tuple[int, ...]) -> Runnable:
            return self._executable(
                Request(graph, weights, arguments, sizes, in_place=in_place), None
            )

        layouts = Layouts(request.graph, weights.arrays, build, self.device.shares_host_memory)
        if layouts.strided(request.arguments, request.sizes):
            return layouts  # contiguous arguments may never come
        return self._executable(request, layouts)

    @collector_paused
    def _executable(self, request: Request, layouts: Layouts | None) -> Executable:
        with Progress() as progress:
            if self.device.runs_ir:
                program, functions = self._generate(self._optimise(request, progress), progress)
            else:
                program, functions = self._load(request, progress)
            progress.update("Preparing weights")
            loaded = Loaded(program, functions, self.device, self.threads)
            return Executable(loaded, request.weights, layouts, request.in_place)

    def _optimise(
        self, request: Request, progress: Progress, reader: WeightReader | None = None
    ) -> Graph:
        _log.info("optimising a graph of %d nodes", len(request.graph.nodes))
        progress.update("Optimising the graph")
        reader = reader or request.weights.reader()
        graph = self.runner.run_graph(request.graph, request.evaluate, reader)
        if self.device.runs_graphs:  # a race has no right answer for an interpreter either
            calls = (node for node in nested_nodes(graph) if isinstance(node, KernelCall))
            for number, call in enumerate(calls):
                self.runner.finish(call.kernel, "its author", number)
        return graph

    @property
    def _builds_at_once(self) -> int:
        return min(_MODULES, available_cores()) if self.device.builds_in_parallel else 1

    def _generate(
        self,
        graph: Graph,
        progress: Progress,
        overwritten: Sequence[int] = (),
        on_module: Callable[[str], None] = lambda _: None,
    ) -> tuple[Program, list[Kernel]]:
        """`on_module` gets the source of each module that is complete before the plan is."""
        modules, names, named = Modules(self._builds_at_once, on_module), NameSupply(), set[str]()

        def emit(kernel: Kernel) -> None:
            with blaming("backend", self.backend):
                source = self.device.emit(kernel, names)
                if source.name in named:
                    raise IRError(
                        f"it named 2 kernels {source.name!r}; take each name from the name supply"
                    )
            named.add(source.name)
            modules.add(Code(source, digest(kernel), kernel.thread_count, takes_error_word(kernel)))

        plan, kernels = plan_graph(
            graph,
            self.runner,
            functools.partial(progress.update, "Scheduling"),
            on_arrays=self.device.runs_on_arrays,
            overwritten=overwritten,
            on_kernel=emit,
        )
        return Program(plan, tuple(modules.codes), modules.finish()), kernels

    def _load(self, request: Request, progress: Progress) -> tuple[Program, list[Any]]:
        reader, builder = request.weights.reader(), Builder(self.device, self._builds_at_once - 1)

        def generate() -> Program:
            if job := self.device.pending_build():
                builder.do_ahead(job)
            graph = self._optimise(request, progress, reader)
            return self._generate(graph, progress, request.overwritten, builder.build_ahead)[0]

        def build(program: Program) -> list[Any]:
            return self._build(program, progress, builder)

        key = self.key(request.graph, request.overwritten)
        try:
            loaded = load_program(key, reader, generate, build)
            builder.close()
        except BaseException:  # which may have struck in that very wait
            builder.close()
            raise
        return loaded

    def _build(
        self, program: Program, progress: Progress, builder: Builder | None = None
    ) -> list[Any]:
        functions: dict[int, Any] = {}
        binaries: dict[tuple[int, ...], bytes] = {}
        binary = (builder or Builder(self.device)).binary

        def build(module: tuple[int, ...]) -> None:
            binaries[module] = binary(module_source([program.kernels[k].source for k in module]))
            progress.update("Building kernels", sum(map(len, [*binaries])), len(program.kernels))

        progress.update("Building kernels", 0, len(program.kernels))
        run_jobs(build, program.modules, min(_MODULES, available_cores()))
        for module in program.modules:
            names = [program.kernels[k].source.name for k in module]
            functions.update(zip(module, self.device.load(binaries[module], names), strict=True))
        return [functions[number] for number in range(len(program.kernels))]
