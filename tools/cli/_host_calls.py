"""Take the host calls that need Python out of a graph that is to be exported."""

import re
from collections.abc import Sequence

from treadle import UnsupportedError
from treadle.ir import Array, Graph, HostCall, Input, Node, Value, fixed_values, nested_nodes
from treadle.pipeline._planning._regions import as_planned
from treadle.runtime._compiling._compiler import Compiler


def store_host_results(
    graph: Graph, arrays: Sequence[Array], compiler: Compiler
) -> tuple[Graph, list[Array]]:
    """Run the host calls on weights now, and make their results new weights after the inputs.

    Gives the graph and an array for each of its inputs. Any other host call must be a C function.
    """
    graph = as_planned(graph, compiler.runner.context)
    fixed = fixed_values(graph)
    calls = [node for node in graph.nodes if isinstance(node, HostCall)]
    everywhere = (node for node in nested_nodes(graph) if isinstance(node, HostCall))
    for call in (call for call in everywhere if call.output() not in fixed):
        if not re.fullmatch(r"[A-Za-z_]\w*", call.symbol or "", re.ASCII):
            raise UnsupportedError(
                f"the program cannot be exported: the host call {call.title} needs Python."
                " Only a C function with a symbol name can be called from exported code."
            )
        if not compiler.device.exports_host_calls:
            raise UnsupportedError(f"{compiler.device.name} cannot export a call of {call.title}")
    weights = {v: Input(v.type, True).output() for c in calls for v in c.outputs if v in fixed}
    results = Graph(graph.inputs, tuple(weights)).evaluate(arrays, {})
    originals = iter(graph.nodes)

    def replace(_: Node) -> list[Value] | None:
        outputs = next(originals).outputs
        return [weights[value] for value in outputs] if outputs[0] in weights else None

    outputs = graph.rewrite(replace).outputs
    return Graph((*graph.inputs, *weights.values()), outputs, graph.sizes), [*arrays, *results]
