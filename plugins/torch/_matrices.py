"""Rewrite the ops of `torch.linalg` in an ATen graph, so that each can be compiled by itself."""

import operator

import torch
from torch.fx import Graph, GraphModule, Node

from treadle.plugins.torch._describe import op_name, traced

aten = torch.ops.aten


def _source(info: Node) -> Node | None:
    """The op that gave `info`, if it can check for itself and has another use."""
    source = info.all_input_nodes[0] if info.target is operator.getitem else None
    if source is None or not isinstance(source.target, torch._ops.OpOverload):
        return None
    can_check = any(p.name == "check_errors" for p in source.target._schema.arguments)
    return source if can_check and any(u.users for u in source.users if u is not info) else None


def _fold_error_checks(graph: Graph) -> None:
    """`inv` is traced as `inv_ex` and a check of its `info`. Make that `inv_ex(check_errors=True)`.

    A converter can then raise the error in the compiled part, and need not work out `info`.
    """
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, op, *arguments = node.args
        if op is not aten._linalg_check_errors.default or not (source := _source(arguments[0])):
            continue
        source.update_kwarg("check_errors", True)
        for result in list(node.users):  # the token that orders effects
            result.replace_all_uses_with(token)
            graph.erase_node(result)
        graph.erase_node(node)


def _spell_transposes(graph: Graph) -> None:
    """A determinant factors the transpose of a contiguous real matrix, as its gradient expects.

    A converter cannot see strides, so the graph must say so.
    """
    for op in (aten._linalg_det.default, aten._linalg_slogdet.default):
        for node in graph.find_nodes(op="call_function", target=op):
            matrix = traced(source := node.args[0])
            if matrix.is_contiguous() and not matrix.is_complex():
                with graph.inserting_before(node), matrix.fake_mode:
                    turned = graph.call_function(aten.transpose.int, (source, -2, -1))
                    turned.meta["val"] = matrix.mT
                node.update_arg(0, turned)


def _is_linalg(node: Node) -> bool:
    return "linalg_" in op_name(node)


def prepare_matrix_ops(module: GraphModule) -> None:
    """Rewrite the graph and its bodies in place. They give what they gave, whoever runs them."""
    for held in module.modules():
        if isinstance(held, GraphModule) and any(map(_is_linalg, held.graph.nodes)):
            _fold_error_checks(held.graph)
            _spell_transposes(held.graph)
            held.recompile()
