"""`treadle verify`, for a graph in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle._errors import InputError, TreadleError
from treadle.diagnosis._case import Case
from treadle.diagnosis._verdict import judge
from treadle.ir import Graph, evaluate_index, format_graph
from treadle.ir._verify import verify_graph
from treadle.pipeline._compare import TOLERANCE
from treadle.pipeline._config import PipelineSource
from treadle.runtime._compiler import Compiler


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
    graph: Graph,
    inputs: Sequence[Any],
    *,
    sizes: Sequence[int] = (),
    backend: str | None = None,
    pipeline: PipelineSource | None = None,
    tolerance: float = TOLERANCE,
    seconds: float = 60,
) -> None:
    """Raise `MiscompileError` unless the compiled graph agrees with the reference on these inputs.

    The error names the first pass, scheduler or backend at fault. Shrinking may take `seconds`.
    """
    __tracebackhide__ = True
    case, compiler = make_case(graph, inputs, sizes), Compiler(backend, pipeline, None)
    if verdict := judge(case, compiler, tolerance, seconds):
        error = MiscompileError(f"{verdict.message}\n\n{format_graph(verdict.case.graph)}")
        error.culprit, error.graph = verdict.culprit, verdict.case.graph
        raise error
