"""Find the writes to arguments that a compiled part can make in the caller's own memory.

Tracing turns `cache[i] = row` into an op that gives a new tensor, and ends the graph with a `copy_`
of all that to the argument. A part that takes over the `copy_` writes only the row. It also saves
a pass over an argument that changes whole, as a parameter does in an optimiser's step.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from treadle.plugins.torch._describe import fills_storage, is_view, named, op_name, traced
from treadle.plugins.torch._probe import tensors_in

COPY = "aten.copy_.default"
_PARTIAL = ("aten.index_put.", "aten.select_scatter.", "aten.slice_scatter.", "aten.scatter")


def is_inference(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether Dynamo's graph is sure to get no backward graph. Only then may it hold the `copy_`.

    Otherwise torch may save an argument for the backward graph, and not notice that it changes.
    """
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if not torch.is_grad_enabled() and not any(node.args[0] for node in switches):
        return True
    results = [node.meta.get("example_value") for node in module.graph.nodes]
    return not any(tensor.requires_grad for tensor in tensors_in([*inputs, *results]))


def mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_alias(node: Node) -> bool:
    is_item = node.target is operator.getitem
    return _is_alias(node.all_input_nodes[0]) if is_item else is_view(node)


def readers(node: Node) -> set[Node]:
    """The nodes that read its memory, also through views."""
    found, pending = set(), [*node.users]
    while pending:
        if (user := pending.pop()) not in found:
            found.add(user)
            pending += user.users if _is_alias(user) else ()
    return found


def _layout(node: Node) -> tuple[object, ...]:
    tensor = traced(node)
    return tensor.dtype, tensor.device, [*map(named, tensor.shape)], [*map(named, tensor.stride())]


def can_write_in_place(node: Node) -> bool:
    """Whether it is a `copy_` to a CPU argument, of some elements or of all in the same layout."""
    if op_name(node) != COPY or len(node.all_input_nodes) != 2:
        return False
    argument, source = node.all_input_nodes
    if argument.op != "placeholder" or traced(argument).device.type != "cpu":
        return False
    if _layout(source)[:3] != _layout(argument)[:3]:
        return False
    if _layout(source) == _layout(argument) and fills_storage(traced(argument)):
        return True
    changes = 0
    while is_view(source) or op_name(source).startswith(_PARTIAL):
        changes += not is_view(source)
        source = source.all_input_nodes[0]
    return source is argument and changes > 0


def can_stand_in(argument: Node, contents: Node) -> bool:
    """Whether those who read the new contents after the write may read the argument instead.

    In eager mode they are the argument: a tensor of its own reaches one only through `aten.copy`.
    """
    return _layout(argument) == _layout(contents)
