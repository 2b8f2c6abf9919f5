"""Have an imported model build the graph for one call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from treadle._collector import collector_paused
from treadle._errors import InputError
from treadle._forks import delays_forks
from treadle.ir import DType, Graph, Input, Shape, Size, TensorType, Value, staged
from treadle.ir._indices._sizes import example_shape
from treadle.pipeline import ImportedModel, ModelInputs
from treadle.runtime._compiled import CompiledGraph, compile
from treadle.runtime._contents import ContentGuard, Observer
from treadle.runtime._feeds import Signature
from treadle.runtime._memory._arrays import Argument
from treadle.runtime._patterns import ShapePattern, Symbols, trace_shapes
from treadle.runtime._session import Session


class ModelGraph(NamedTuple):
    """It serves the calls that match its pattern and pass its guards."""

    compiled: CompiledGraph
    pattern: ShapePattern
    guards: tuple[ContentGuard, ...]
    is_random: bool
    """Whether it takes a random state as its last argument."""


@delays_forks
@collector_paused
def build_graph(
    model: ImportedModel,
    signature: Signature,
    session: Session,
    arrays: Mapping[str, Argument],
    outputs: Sequence[str],
    symbols: Symbols,
) -> ModelGraph:
    """Of the axes in `symbols`, those that the model leaves open become sizes."""

    def trace(
        shapes: tuple[Shape, ...], sizes: tuple[Size, ...]
    ) -> tuple[Graph, Mapping[str, Value], Observer]:
        inputs = {
            name: Input(TensorType(DType.of(array.dtype), shape), label=name).output()
            for (name, array), shape in zip(arrays.items(), shapes, strict=True)
        }
        examples = dict(zip(sizes, example_shape(sizes), strict=True))
        observer = Observer([*inputs.values()], [*arrays.values()], model.weights, examples)
        given = ModelInputs(inputs, observer.specialise)
        results, fixed = model.build(given)
        wanted = tuple(results[name] for name in outputs)
        arguments = (*inputs.values(), given.random_state)
        return Graph((*arguments, *fixed.values()), wanted, sizes), fixed, observer

    names = list(arrays)
    labels = {(k, axis): signature.size_label(arrays, names[k], axis) for k, axis in symbols}
    shapes = tuple(array.shape for array in arrays.values())
    try:
        (graph, fixed, observer), pattern = trace_shapes(
            shapes, {axis: label for axis, label in labels.items() if label}, trace
        )
    except InputError as error:
        if cause := signature.disagreement(arrays):
            raise InputError(f"{error}\n{cause}") from None
        raise
    graph, state = _labelled(staged(graph), fixed), graph.inputs[len(arrays)]
    is_random = state in graph.outputs or any(state in node.inputs for node in graph.nodes)
    if not is_random:
        graph = attrs.evolve(graph, inputs=tuple(v for v in graph.inputs if v is not state))
    weights = {name: model.weights[name] for name in fixed}
    writes = {
        k: names.index(model.writes[name]) for k, name in enumerate(outputs) if name in model.writes
    }
    compiled = compile(graph, weights=weights, writes=writes, session=session)
    return ModelGraph(compiled, pattern, tuple(observer.guards.values()), is_random)


def _label(value: Value) -> str:
    assert isinstance(value.node, Input)
    return value.node.label


def _labelled(graph: Graph, fixed: Mapping[str, Value]) -> Graph:
    """`compile` finds a weight by its input's label, which an importer need not have set."""
    new = {
        value: Input(value.type, fixed=True, label=name).output()
        for name, value in fixed.items()
        if _label(value) != name
    }
    return graph.rewrite(lambda _: None, [new.get(v, v) for v in graph.inputs]) if new else graph
