"""Move the error checks of `torch.linalg` into the ops that they check."""

import operator

import torch
from torch.fx import GraphModule, Node

_CHECK = torch.ops.aten._linalg_check_errors.default


def _source(info: Node) -> Node | None:
    """The op that gave `info`, if it can check for itself and has another use."""
    source = info.all_input_nodes[0] if info.target is operator.getitem else None
    if source is None or not isinstance(source.target, torch._ops.OpOverload):
        return None
    can_check = any(p.name == "check_errors" for p in source.target._schema.arguments)
    return source if can_check and any(u.users for u in source.users if u is not info) else None


def fold_error_checks(module: GraphModule) -> None:
    """`inv` is traced as `inv_ex` and a check of its `info`. Make that `inv_ex(check_errors=True)`.

    A converter can then raise the error in the compiled part, and need not work out `info`.
    """
    graph, wrapper = module.graph, torch.ops.higher_order.with_effects
    for node in graph.find_nodes(op="call_function", target=wrapper):
        token, op, *arguments = node.args
        if op is not _CHECK or not (source := _source(arguments[0])):
            continue
        source.update_kwarg("check_errors", True)
        for result in list(node.users):  # the token that orders effects
            result.replace_all_uses_with(token)
            graph.erase_node(result)
        graph.erase_node(node)
        module.recompile()
