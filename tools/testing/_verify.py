"""`treadle verify`, for a graph, a model or a function in memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import InputError, Model, TreadleError, jit
from treadle.diagnosis._case import Case
from treadle.diagnosis._diagnose import Diagnosis, diagnose
from treadle.diagnosis._expected import Expected, named_results
from treadle.diagnosis._front_end import FrontEnd, as_a_call_would, imported, traced
from treadle.ir import Graph, evaluate_index, format_graph, staged
from treadle.ir._verify import verify_graph
from treadle.pipeline._compare import TOLERANCE
from treadle.pipeline._config import PipelineSource
from treadle.plugins.numpy._jit import Function
from treadle.runtime._compiling._compiler import Compiler


class MiscompileError(TreadleError, AssertionError):
    """Compiled code fails, or disagrees with the reference. `graph` is a small case of it."""

    culprit: str
    graph: Graph
    seed: int | None = None
    """The seed of the random program that it was found on, if it was."""


def make_case(graph: Graph, inputs: Sequence[Any], sizes: Sequence[int]) -> Case:
    """The case, if the arrays and the sizes fit the graph."""
    if not isinstance(graph, Graph):
        raise InputError(f"expected a Graph, not a {type(graph).__name__}")
    graph = staged(graph)
    verify_graph(graph)
    for what, given, wanted in (("inputs", inputs, graph.inputs), ("sizes", sizes, graph.sizes)):
        if len(given) != len(wanted):
            raise InputError(f"the graph has {len(wanted)} {what}, and was given {len(given)}")
    arrays, known = tuple(map(np.asarray, inputs)), dict(zip(graph.sizes, sizes, strict=True))
    for position, (array, value) in enumerate(zip(arrays, graph.inputs, strict=True)):
        shape = tuple(evaluate_index(extent, known) for extent in value.shape)
        if (array.dtype, array.shape) != (value.dtype.numpy, shape):
            raise InputError(
                f"input {position} must be {value.dtype}{shape}, not {array.dtype}{array.shape}"
            )
    return Case(graph, arrays, tuple(sizes))


def verify(
    graph: Graph | Model | Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any],
    *,
    sizes: Sequence[int] = (),
    backend: str | None = None,
    pipeline: PipelineSource | None = None,
    tolerance: float = TOLERANCE,
    seconds: float = 60,
    expect: Any = None,
) -> dict[str, float]:
    """Raise `MiscompileError` unless the compiled graph agrees with the reference on these inputs.

    In place of a graph it takes a model with its feeds, or a function with its arguments. The error
    names the first step at fault. `seconds` bounds the search for it, and starts at the mismatch.

    `expect` has another engine's outputs, as a list, a mapping or a `.npz` file. They check the
    import or the tracing. Without them, a function is compared with itself in plain Python, and
    the import of a model is not checked.

    It returns the relative L2 error that each approximate step added, by the step's name.
    """
    __tracebackhide__ = True
    expected = None if expect is None else Expected.of(expect)
    if isinstance(graph, Model):
        if not isinstance(inputs, Mapping):
            raise InputError("give a model's inputs as a dict, as for Model.run")
        case, front_end = imported(graph, inputs, expected)
        own = graph._session
        chosen = own.pipeline if pipeline is None else pipeline
        compiler = Compiler(backend or own.backend, chosen, own.threads)
        diagnosis = diagnose(case, compiler, tolerance, seconds, front_end=front_end)
    elif callable(graph):
        options = {"backend": backend, "pipeline": pipeline}
        function = graph if isinstance(graph, Function) else jit(graph)
        function = function._with_options({k: v for k, v in options.items() if v is not None})
        args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})

        def attempt(exact_because: str | None) -> Diagnosis:
            case, front_end = traced(function, args, kwargs, expected, exact_because)
            return diagnose(case, function._compiler(), tolerance, seconds, front_end=front_end)

        diagnosis = as_a_call_would(attempt)
    else:
        if isinstance(inputs, Mapping):
            raise InputError("give a graph's inputs as a list, in the graph's order")
        case, compiler = make_case(graph, inputs, sizes), Compiler(backend, pipeline, None)
        front_end = FrontEnd("the graph", lambda ys: named_results(case.results(ys)), expected)
        diagnosis = diagnose(
            case.without_complex(), compiler, tolerance, seconds, front_end=front_end
        )
    if finding := diagnosis.finding:
        shown = "" if finding.in_front_end else f"\n\n{format_graph(finding.case.graph)}"
        error = MiscompileError(finding.message + shown)
        error.culprit, error.graph = finding.culprit, finding.case.graph
        raise error
    errors: dict[str, float] = {}
    for measured in diagnosis.approximations:  # a pipeline may run a pass more than once
        errors[measured.name] = errors.get(measured.name, 0) + measured.error
    return errors
