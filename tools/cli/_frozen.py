"""Trace and lower a program once and for all, into what a device exports."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle import ops
from treadle._errors import UnsupportedError
from treadle._model import Model
from treadle.array import Function
from treadle.cli._host_calls import store_host_results
from treadle.cli._programs import Program
from treadle.diagnosis._expected import flatten
from treadle.ir import DType, Graph, Index, Lifetime, Op, maximum, staged, without_complex
from treadle.ir._indices._sizes import Guard
from treadle.plugins.numpy._nesting import put_together
from treadle.runtime import Export, ShapePattern
from treadle.runtime._compiling._compiler import Compiler, Request
from treadle.runtime._compiling._program import module_source
from treadle.runtime._compiling._progress import Progress
from treadle.runtime._memory._interleaved import interleaved
from treadle.runtime._patterns import describe_guard
from treadle.runtime._running._weights import Weights


@attrs.frozen
class _Trace:
    """`inputs` names the graph's first inputs. The rest keep the values that they have now."""

    request: Request
    pattern: ShapePattern
    inputs: Sequence[str]
    outputs: Sequence[str]
    sizes: Sequence[str]


def _trace_model(model: Model, feeds: Mapping[str, Any]) -> _Trace:
    (compiled, pattern, content_guards, is_random), arguments = model._first_graph(feeds, None)
    if content_guards:
        raise UnsupportedError(
            "the model cannot be exported: the values of its inputs decide a shape or a branch."
            " Make those inputs constants of the model."
        )
    inputs = [name for name in model._signature.inputs if name in feeds]
    if is_random:
        inputs.append("random_state")
    labels = [size.label for size in pattern.sizes]
    return _Trace(compiled._request(*arguments), pattern, inputs, model._signature.outputs, labels)


def _trace_function(function: Function, feeds: Mapping[str, Any]) -> _Trace:
    bound = inspect.BoundArguments(function._signature, dict(feeds))
    arguments = function._sort(bound.args, bound.kwargs)
    assert arguments is not None, "the command line gives no traced value"
    traced, pattern, arguments = function._trace(arguments, function._symbols(arguments))
    sizes = pattern.match(arguments.shapes) or ()
    known = traced.known(arguments, sizes)
    if traced.written:
        raise UnsupportedError(
            "a function that writes to an argument cannot be exported. Return the new array."
        )
    try:
        traced.inputs(arguments, {k: v for k, v in known.items() if k not in pattern.sizes})
    except KeyError:
        raise UnsupportedError(
            "the function cannot be exported with dynamic sizes: Python works out a float from a"
            " size in each call. Divide the array by the size instead, or leave out --dynamic."
        ) from None
    leaves = [0 if result is None else result(known) for result in traced.results]
    returned = traced.results.count(None)
    if sum(leaf is not None for leaf in leaves) != returned:
        raise UnsupportedError("an exported function can return only arrays")
    outputs = [name for name, _ in flatten("", put_together(traced.outline, iter(leaves)))]
    if len(outputs) != returned:  # some are inside an object
        outputs = [f"output_{k}" for k in range(returned)]
    places = {
        extent: f"{owner}.shape[{axis}]"
        for owner, shape in reversed(list(zip(arguments.owners, pattern.shapes, strict=True)))
        for axis, extent in reversed(list(enumerate(shape)))
    }
    labels = [places[size] for size in pattern.sizes]
    graph = _with_checks_in_results(traced.graph, returned)
    inputs = [interleaved(array) for array in traced.inputs(arguments, known)]
    request = Request(without_complex(staged(graph)), Weights(), inputs, sizes)
    return _Trace(request, pattern, arguments.owners, outputs, labels)


def _with_checks_in_results(graph: Graph, returned: int) -> Graph:
    """Outputs past the function's results are there to be checked, and C has no place for them.

    So each result is made to depend on them, through a condition that always holds.
    """
    results = graph.outputs[:returned]
    for checked in graph.outputs[returned:]:
        flags = ops.cast(ops.cast(checked, DType.BOOL), DType.INT64)
        count = ops.reduce(ops.Fold(Op.ADD), flags, range(len(flags.shape)))
        holds = ops.elementwise(Op.NE, count, -1)
        results = tuple(ops.check(result, holds, "a count is negative") for result in results)
    return Graph(graph.inputs, results, graph.sizes)


def _requirement(guard: Guard) -> Index:
    """An index that is zero or more just where the guard holds."""
    if not guard.equality:
        return guard.index if guard.outcome else -guard.index - 1
    distance = maximum(guard.index, -guard.index)
    return -distance if guard.outcome else distance - 1


def freeze(name: str, program: Program, feeds: Mapping[str, Any], compiler: Compiler) -> Export:
    subject = program.subject
    if isinstance(subject, Model):
        trace = _trace_model(subject, feeds)
    else:
        with program.locating():
            trace = _trace_function(subject, feeds)
    request, graph = trace.request, trace.request.graph
    if not graph.outputs:
        raise UnsupportedError("the program returns no array, so there is nothing to export")
    with Progress() as progress:
        optimised = compiler._optimise(request, progress)
        optimised, arrays = store_host_results(optimised, request.inputs(), compiler)
        generated, _ = compiler._generate(optimised, progress)
    plan, given = generated.plan, len(trace.inputs)
    contents = {
        slot: np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        for slot, array in zip(plan.inputs[given:], arrays[given:], strict=True)
    }
    for slot, described in enumerate(plan.slots):
        if described.lifetime is Lifetime.CONSTANT:
            contents[slot] = memoryview(described.data)
    used = {*plan.slots_of_run, *(slot for launch in plan.prepare for slot in launch.slots)}
    labels = dict(zip(plan.sizes, trace.sizes, strict=True))
    guards = [*(Guard(size, False, True) for size in plan.sizes), *trace.pattern._guards]
    return Export(
        name,
        plan,
        module_source([code.source for code in generated.kernels]),
        [(code.source.name, code.checks_indices) for code in generated.kernels],
        trace.sizes,
        [(label, plan.inputs[k], graph.inputs[k].type) for k, label in enumerate(trace.inputs)],
        [(label, *output) for label, output in zip(trace.outputs, plan.outputs, strict=True)],
        {slot: data for slot, data in contents.items() if slot in used},
        [(_requirement(guard), describe_guard(guard, labels)) for guard in guards],
    )
