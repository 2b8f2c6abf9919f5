"""`treadle.compile`: check a graph, its weights and its arguments, and run it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from treadle._errors import InputError, IRError, near_match
from treadle._forks import ProcessLock
from treadle.ir import Array, Graph, Input, Node, Value, format_shape, staged, without_complex
from treadle.ir._verify import verify_graph
from treadle.pipeline._config import PipelineSource
from treadle.runtime._compiling._compiler import Request, Runnable
from treadle.runtime._compiling._lowered import Lowered
from treadle.runtime._feeds import as_argument
from treadle.runtime._memory._adapted import AdaptedArrays
from treadle.runtime._memory._arrays import Argument
from treadle.runtime._memory._interleaved import ComplexPorts, interleaved
from treadle.runtime._patterns import pattern_of
from treadle.runtime._running._weights import Weights
from treadle.runtime._session import OnDevice, Session
from treadle.runtime._shortage import reports_shortage
from treadle.runtime._writing._forms import as_it_runs
from treadle.runtime._writing._overlap import overlapping, require_writable
from treadle.runtime._writing._writer import Writer


def compile(
    graph: Graph,
    *,
    weights: Mapping[str, Array] | None = None,
    writes: Mapping[int, int] | None = None,
    backend: str | None = None,
    pipeline: PipelineSource | None = None,
    threads: int | None = None,
    session: Session | None = None,
) -> "CompiledGraph":
    """Make graph IR callable on arrays. Its kernels are built when it is first called.

    `weights` has an array for the label of each fixed input, and those arrays must not change
    afterwards. A `session` takes the place of `backend`, `pipeline` and `threads`.

    `writes` maps positions of outputs to positions of arguments. A call stores each such output in
    the caller's array, and returns that array in its place. A call that fails changes no array.
    """
    inputs = _checked_inputs(graph)
    graph = staged(graph)
    verify_graph(graph)
    if session is None:
        session = Session(backend=backend, pipeline=pipeline, threads=threads)
        session._on()  # reports a bad option now
    elif not isinstance(session, Session):
        raise InputError(f"session must be a treadle.runtime.Session, not {session!r}")
    elif (backend, pipeline, threads) != (None, None, None):
        raise InputError("give backend, pipeline and threads to the session, and not beside it")
    if not isinstance(weights, Mapping | None):
        raise InputError(f"weights must be a dict by label, not a {type(weights).__name__}")
    named = {
        position: (node.label, session._admit(node.label, _weight(node, weights or {})))
        for position, node in enumerate(inputs)
        if node.fixed
    }
    arguments = [node for node in inputs if not node.fixed]
    unused = set(weights or ()).difference(name for name, _ in named.values())
    if label := next((node.label for node in arguments if node.label in unused), None):
        raise InputError(
            f"weights has {label!r}, but that input is an argument. To make it a weight, write"
            f" Input(type, fixed=True, label={label!r})."
        )
    return CompiledGraph(graph, arguments, named, session, _writes(writes, graph, arguments))


def _writes(writes: object, graph: Graph, arguments: Sequence[Input]) -> dict[int, int]:
    if writes is None:
        return {}
    if not isinstance(writes, Mapping):
        raise InputError(f"writes must be a dict from outputs to arguments, not {writes!r}")
    for output, argument in writes.items():
        for position, count, kind in (
            (output, len(graph.outputs), "outputs"),
            (argument, len(arguments), "arguments"),
        ):
            if type(position) is not int or not 0 <= position < count:
                raise InputError(f"writes has {position!r}, but the graph has {count} {kind}")
        if (type_ := graph.outputs[output].type) != arguments[argument].type:
            raise InputError(
                f"output {output} is {type_}, so it cannot be written to argument {argument},"
                f" which is {arguments[argument].type}"
            )
    if len(set(writes.values())) < len(writes):
        raise InputError(f"writes sends two outputs to one argument: {writes!r}")
    return dict(sorted(writes.items()))


def _checked_inputs(graph: object) -> list[Input]:
    """The input nodes, if this is a graph of the right form."""
    if not isinstance(graph, Graph):
        raise InputError(
            f"compile takes a treadle.ir.Graph, not a {type(graph).__name__}. Use Graph(inputs,"
            " outputs) for values, parse_graph for text, treadle.jit for a function, and"
            " treadle.load for a model."
        )
    for field, values in (("inputs", graph.inputs), ("outputs", graph.outputs)):
        if not isinstance(values, tuple):
            raise IRError(f"a graph's {field} must be a tuple, not a {type(values).__name__}")
        for value in values:
            if not isinstance(value, Value):
                fix = "; give its output()" if isinstance(value, Node) else ""
                raise IRError(f"a graph's {field} are values, not a {type(value).__name__}{fix}")
    if not isinstance(graph.sizes, tuple):
        raise IRError(f"a graph's sizes must be a tuple, not a {type(graph.sizes).__name__}")
    inputs = []
    for position, value in enumerate(graph.inputs):
        if not isinstance(value.node, Input):
            raise IRError(f"input {position} of the graph is {value}; each must be an Input's")
        inputs.append(value.node)
    return inputs


def _weight(node: Input, weights: Mapping[str, Array]) -> Array:
    if not node.label:
        raise IRError(f"the fixed input of type {node.type} needs a label, to name its weight")
    if node.label not in weights:
        hint = near_match(node.label, map(str, weights)) if weights else "Pass weights={...}."
        raise InputError(f"the graph needs a weight named {node.label!r}. {hint}")
    title, weight = f"weight {node.label!r}", weights[node.label]
    if not isinstance(weight, np.ndarray | np.generic):
        raise InputError(f"{title} must be a NumPy array, not a {type(weight).__name__}")
    weight = np.asarray(as_argument(title, weight, node.type.dtype.numpy, "the graph"))
    if weight.shape != node.type.shape:
        wanted = format_shape(node.type.shape)
        raise InputError(f"{title} has shape {weight.shape}, but the graph takes {wanted}")
    return weight


class CompiledGraph:
    """What `treadle.compile` returns. Threads may call it at once."""

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[Input],
        weights: Mapping[int, tuple[str, Array]],
        session: Session,
        writes: Mapping[int, int],
    ) -> None:
        self._writes = writes
        self._graph, self._session = without_complex(graph), session
        self._weights = {
            position: (name, np.asarray(interleaved(array)))
            for position, (name, array) in weights.items()
        }
        self._complex_outputs = [k for k, y in enumerate(graph.outputs) if y.dtype.kind == "c"]
        self._dtypes = [node.type.dtype.numpy for node in arguments]
        self._titles = [f"argument {node.label or k!r}" for k, node in enumerate(arguments)]
        self._pattern = pattern_of([node.type.shape for node in arguments], graph.sizes)
        self._runnables: dict[str, Runnable] = {}  # by device
        self._lock = ProcessLock()

    def __call__(self, *arrays: Any, keep_on_device: Collection[int] = ()) -> list[Any]:
        """The outputs, given an array for each input that is not fixed.

        The arrays' shapes give the graph's sizes their values. The outputs at the positions in
        `keep_on_device` come as a `DeviceArray`, and the others are of the arguments' kind.
        """
        positions = range(len(self._graph.outputs))
        if not isinstance(keep_on_device, Collection) or any(
            k not in positions for k in keep_on_device
        ):
            raise InputError(
                f"keep_on_device must list positions among the {len(positions)} outputs, not"
                f" {keep_on_device!r}"
            )
        adapted, arguments, sizes = self._bind(arrays)
        if writes := self._writes:
            self._check_written(adapted.arrays)
            keep_on_device = {*keep_on_device, *writes}  # so that they are not wrapped
        with adapted.ordered():
            runnable = self._runnable(adapted.device, arguments, sizes)
            outputs = adapted._run(runnable, arguments, sizes, keep_on_device, len(positions))
            for output, argument in writes.items():
                is_written = outputs[output] is arguments[argument]
                adapted.assign(
                    argument, (adapted.arrays[argument] if is_written else outputs[output])
                )
                outputs[output] = arrays[argument]
        return outputs

    def _check_written(self, arrays: Sequence[Any]) -> None:
        written = list(self._writes.values())
        for position in written:
            require_writable(
                arrays[position], f"the graph writes to {self._titles[position]}, which"
            )
        if pair := overlapping([arrays[k] for k in written], range(len(written))):
            earlier, later = (self._titles[written[k]] for k in sorted(pair))
            raise InputError(
                f"the graph writes to {later}, which overlaps {earlier}; pass a copy of one of them"
            )

    def lower(self, *arrays: Any) -> Lowered:
        """The code that these arguments would get, without building or running it."""
        adapted, arguments, sizes = self._bind(arrays)
        on_device = self._session._on(adapted.device)
        with adapted.ordered():
            request = self._request_for(on_device, arguments, sizes)
            return on_device.compiler.lower(as_it_runs(request, on_device.compiler.device))

    def unchecked(self, *arrays: Any) -> Callable[..., list[Any]]:
        """Build the graph for these arrays' device, and return `run(arrays, sizes, kept=())`.

        `run` takes NumPy arrays or `AdaptedArrays.arrays`, and a tuple with the values of the
        graph's sizes. It gives NumPy arrays, and a `DeviceArray` at each position in `kept`. It
        checks nothing, so a wrong dtype, shape or size makes it read or write out of bounds.

        With `writes`, the arrays must pass `require_writable`. Give the result of each written
        output to `AdaptedArrays.assign`, which finishes the write for another library's array.
        """
        adapted, arguments, sizes = self._bind(arrays)
        with adapted.ordered():
            return self._runnable(adapted.device, arguments, sizes)

    def _request(self, *arrays: Any) -> Request:
        """The graph with all its inputs, as the tools take it."""
        _, arguments, sizes = self._bind(arrays)
        given = [interleaved(argument) for argument in arguments]
        return Request(self._graph, Weights(self._weights), given, sizes, writes=self._writes)

    def _request_for(
        self, on_device: OnDevice, arguments: Sequence[Argument], sizes: tuple[int, ...]
    ) -> Request:
        weights = Weights(self._weights, on_device.prepared)
        given = [interleaved(argument) for argument in arguments]
        return Request(self._graph, weights, given, sizes, writes=self._writes)

    def _bind(self, arrays: Sequence[Any]) -> tuple[AdaptedArrays, list[Argument], tuple[int, ...]]:
        """Check the arrays of a call, and find the values of the sizes."""
        titles = self._titles
        if len(arrays) != len(titles):
            listed = ", ".join(title.removeprefix("argument ") for title in titles)
            raise InputError(
                f"the graph has the arguments ({listed}), so it takes {len(titles)}, but the call"
                f" gives {len(arrays)}"
            )
        adapted = AdaptedArrays(arrays, titles.__getitem__)
        arguments = [
            as_argument(title, array, dtype, "the graph")
            for title, array, dtype in zip(titles, adapted.arrays, self._dtypes, strict=True)
        ]
        shapes = tuple(argument.shape for argument in arguments)
        if (sizes := self._pattern.match(shapes)) is None:
            raise InputError(self._pattern._mismatch(shapes, titles))
        return adapted, arguments, sizes

    @reports_shortage
    def _runnable(
        self, device: str | None, arguments: Sequence[Argument], sizes: tuple[int, ...]
    ) -> Runnable:
        on_device = self._session._on(device)
        name = on_device.compiler.device.name
        if name not in self._runnables:
            with self._lock():
                if name not in self._runnables:
                    request = self._request_for(on_device, arguments, sizes)
                    compiler = on_device.compiler
                    run = Writer(compiler, request) if self._writes else compiler.compile(request)
                    if self._complex_outputs or any(d.kind == "c" for d in self._dtypes):
                        run = ComplexPorts(run, self._complex_outputs, self._writes)
                    self._runnables[name] = run
        return self._runnables[name]
