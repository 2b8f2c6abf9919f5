"""Decide who runs each node of an ATen graph: a compiled part, or torch."""

import enum
import operator

import torch
from torch.fx import Node

from treadle import UnsupportedError
from treadle.plugins.torch._describe import (
    example,
    is_integer,
    op_name,
    stand_in,
    step,
    tensors_of,
    traced,
)
from treadle.plugins.torch._part import PYTHON, Converters

# They hand over a number, check something, or allocate: there is nothing to compile.
_BOOKKEEPING = ("aten._local_scalar_dense.", "aten._assert", "aten.sym_", "profiler.")


class Role(enum.Enum):
    COMPILED = enum.auto()
    FREE = enum.auto()
    """A view, or arithmetic on sizes. Whoever needs it gets a copy, torch included."""
    TORCH = enum.auto()


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or op_name(node) == "aten._unsafe_view.default"


def _draws(node: Node) -> bool:
    """Whether it only takes numbers from torch's generator, which is what makes seeds work."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and all(
        _is_blank(source) or not tensors_of(source) for source in node.all_input_nodes
    )


def _is_blank(node: Node) -> bool:
    return op_name(node).startswith("aten.empty")


def _transfers(node: Node) -> bool:
    """Whether it reads another device. Any op may read a tensor of rank 0 from the host."""
    devices = {tensor.device for tensor in tensors_of(node)}
    read = (tensor for source in node.all_input_nodes for tensor in tensors_of(source))
    return bool(devices) and any(
        t.device not in devices and (t.ndim or t.device.type != "cpu") for t in read
    )


class Roles(dict[Node, Role]):
    """The role of each node. `lacking` has the ops that fall to torch, with the reason."""

    def __init__(self, graph: torch.fx.Graph, converters: Converters) -> None:
        self._converters, self._tried = converters, dict[str, str | None]()
        self.lacking: dict[str, str] = {}
        for node in graph.nodes:
            self[node] = self._role(node)

    def _role(self, node: Node) -> Role:
        name = op_name(node)
        if node.op != "call_function":
            return Role.TORCH
        if node.target is operator.getitem:
            return self[node.all_input_nodes[0]]
        if not isinstance(node.target, torch._ops.OperatorBase) and not tensors_of(node):
            operands = (node, *node.all_input_nodes)
            exact = name in PYTHON and all(is_integer(traced(operand)) for operand in operands)
            return Role.FREE if exact else Role.TORCH
        if _draws(node) or (_is_blank(node) and all(map(_draws, node.users))):
            return Role.TORCH
        if name == "aten._to_copy.default" and _transfers(node):
            return Role.TORCH
        is_free = _is_view(node) or name.startswith(_BOOKKEEPING)
        if (reason := self._refusal(node)) is None:
            return Role.FREE if is_free else Role.COMPILED
        if not is_free:
            self.lacking.setdefault(name, reason)
        return Role.TORCH

    def _refusal(self, node: Node) -> str | None:
        """Try the converter on the sizes that were traced, once for all layers that are alike."""
        if op_name(node) not in self._converters:
            return ""
        if _transfers(node):
            return "its tensors are on several devices"
        places = {source: str(k) for k, source in enumerate(node.all_input_nodes)}
        try:
            trial = step(node, example, places.__getitem__)
            values = {name: stand_in(traced(source)) for source, name in places.items()}
        except UnsupportedError as error:
            return str(error)
        if (key := repr((trial, values))) not in self._tried:
            try:
                trial.build(self._converters, values, {})
                self._tried[key] = None
            except UnsupportedError as error:
                self._tried[key] = str(error)
        return self._tried[key]
