"""Run a function on stand-ins for its arguments, and keep the graph that it builds."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np

from treadle._errors import UnsupportedError
from treadle.array._arguments import ARRAY, FLOAT, Arguments
from treadle.array._nesting import put_together, take_apart
from treadle.array._purity import is_immutable
from treadle.array._trace import Known, RuntimeFloat, SymbolicInt, Trace, on_host
from treadle.array._traced import TracedArray
from treadle.ir import Array, DType, Graph, Input, Shape, Size, TensorType
from treadle.pipeline._registry import registry
from treadle.runtime._compiler import Request
from treadle.runtime._variants import Pattern, Place, trace_shapes
from treadle.runtime._weights import Weights
from treadle.schedule import Step
from treadle.schedule._whole import as_one_group


@attrs.frozen
class Traced:
    """A graph, and how to get its hidden inputs and the function's results."""

    graph: Graph
    hidden: list[Callable[[Known], Array]]
    outline: object
    results: list[Callable[[Known], Any] | None]  # None stands for the graph's next output
    written: tuple[int, ...] = ()
    """The inputs that the function writes to. Their new contents are the graph's last outputs."""

    def known(self, arguments: Arguments, sizes: tuple[int, ...]) -> Known:
        return {
            **dict(enumerate(arguments.leaves)),
            **dict(zip(self.graph.sizes, sizes, strict=True)),
        }

    def inputs(self, arguments: Arguments, known: Known) -> list[Array]:
        return arguments.arrays + [fetch(known) for fetch in self.hidden]

    def request(self, arguments: Arguments, sizes: tuple[int, ...]) -> Request:
        return Request(
            self.graph, Weights(), self.inputs(arguments, self.known(arguments, sizes)), sizes
        )

    def result(self, outputs: Iterable[Any], known: Known) -> Any:
        """What the function returns, given the graph's outputs."""
        supply = iter(outputs)
        leaves = [next(supply) if result is None else result(known) for result in self.results]
        return put_together(self.outline, iter(leaves))


def trace_function(
    function: Callable[..., Any],
    signature: inspect.Signature,
    arguments: Arguments,
    symbols: dict[Place, str],
    steps: tuple[Step, ...] | None,
) -> tuple[Traced, Pattern]:
    def attempt(shapes: tuple[Shape, ...], sizes: tuple[Size, ...]) -> Traced:
        trace = Trace(registry().converters("numpy"))
        inputs = [
            Input(TensorType(DType.of(array.dtype), shape), label=owner).output()
            for array, shape, owner in zip(arguments.arrays, shapes, arguments.owners, strict=True)
        ]
        values = iter(inputs)
        leaves = (
            RuntimeFloat(trace, operator.itemgetter(k))
            if kind == FLOAT
            else TracedArray(trace, next(values), True, isinstance(leaf, np.generic))
            if isinstance(kind, tuple) and kind[0] == ARRAY
            else leaf
            for k, (leaf, kind) in enumerate(zip(arguments.leaves, arguments.kinds, strict=True))
        )
        stand_ins = {name: put_together(o, leaves) for name, o in arguments.outlines.items()}
        bound = inspect.BoundArguments(signature, stand_ins)
        returned: list[Any] = []
        outline = take_apart(function(*bound.args, **bound.kwargs), returned)
        results = [_result(leaf) for leaf in returned]
        outputs = tuple(
            trace.value(leaf) for leaf, r in zip(returned, results, strict=True) if r is None
        )
        graph = Graph((*inputs, *(value for value, _ in trace._hidden)), outputs, sizes)
        if steps is not None and outputs:
            graph, _ = as_one_group(graph, steps)
        return Traced(graph, [fetch for _, fetch in trace._hidden], outline, results)

    return trace_shapes(arguments.shapes, symbols, attempt)


def _result(leaf: Any) -> Callable[[Known], Any] | None:
    if isinstance(leaf, TracedArray | np.ndarray):
        return None
    if isinstance(leaf, RuntimeFloat | SymbolicInt):
        return on_host(leaf)
    if not is_immutable(leaf):
        raise UnsupportedError(
            f"a compiled function cannot return a {type(leaf).__name__}; it can return arrays and"
            " numbers, in tuples, lists and dicts"
        )
    return lambda _: leaf
