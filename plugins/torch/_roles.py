"""Decide who runs each node of an ATen graph: a compiled part, or torch."""

import enum
import operator

import torch
from torch.fx import Node

from treadle import UnsupportedError
from treadle.plugins.torch._describe import (
    example,
    fills_storage,
    is_integer,
    memory_order,
    op_name,
    stand_in,
    step,
    tensors_of,
    traced,
)
from treadle.plugins.torch._part import PYTHON, Converters

# They hand over a number, check something, or allocate: there is nothing to compile.
_BOOKKEEPING = ("aten._local_scalar_dense.", "aten._assert", "aten.sym_", "profiler.")
# Of their tensor, they read only the shape.
_DRAWS_LIKE = tuple(
    f"aten.{name}"
    for name in "rand_like. randn_like. randint_like. bernoulli.p uniform. normal_functional."
    " exponential. cauchy. geometric. log_normal. random.".split()
)
_REPLAYED_DRAWS = ("run_and_save_rng_state", "run_with_rng_state")  # in a checkpoint


class Role(enum.Enum):
    COMPILED = enum.auto()
    FREE = enum.auto()
    """A view, or arithmetic on sizes. Whoever needs it gets a copy, torch included."""
    TORCH = enum.auto()


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or op_name(node) == "aten._unsafe_view.default"


def _draws(node: Node) -> bool:
    """Whether it only takes numbers from torch's generator, which is what makes seeds work."""
    if op_name(node) in _REPLAYED_DRAWS:
        return True
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_seeded and (
        op_name(node).startswith(_DRAWS_LIKE) or not any(map(tensors_of, node.all_input_nodes))
    )


def keeps_order(node: Node) -> bool:
    """Whether it has an effect, such as on the generator, that the next such node may see."""
    return node.op == "call_function" and (node.is_impure() or _draws(node))


def _is_blank(node: Node) -> bool:
    return op_name(node).startswith("aten.empty")


def _transfers(node: Node) -> bool:
    """Whether it reads another device. Any op may read a tensor of rank 0 from the host."""
    devices = {tensor.device for tensor in tensors_of(node)}
    read = (tensor for source in node.all_input_nodes for tensor in tensors_of(source))
    return bool(devices) and any(
        t.device not in devices and (t.ndim or t.device.type != "cpu") for t in read
    )


def _is_strided(node: Node) -> bool:
    return op_name(node).startswith("aten.as_strided")


def _keeps_storage(node: Node) -> bool:
    """Whether its result has a copy of its first argument's whole storage."""
    return "_scatter." in op_name(node) or op_name(node) == "aten.copy.default"


def _embedded(graph: torch.fx.Graph) -> set[Node]:
    """Those whose storage is not just their elements. A fake tensor does not always show that."""
    found: set[Node] = set()
    for node in graph.nodes:
        inherits = (_is_view(node) or _keeps_storage(node)) and node.all_input_nodes[0] in found
        if inherits or not all(map(fills_storage, tensors_of(node))):
            found.add(node)
    return found


class Roles(dict[Node, Role]):
    """The role of each node. `lacking` has the ops that fall to torch, with the reason."""

    def __init__(self, graph: torch.fx.Graph, converters: Converters) -> None:
        self._converters, self._tried = converters, dict[str, str | None]()
        self.lacking: dict[str, str] = {}
        sees_storage = any(map(_is_strided, graph.nodes))
        self._embedded = _embedded(graph) if sees_storage else set()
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
            self.lacking.setdefault(str(node.args[1]) if name == "with_effects" else name, reason)
        return Role.TORCH

    def _needs_storage(self, node: Node) -> bool:
        """A part has only a tensor's elements, which it counts in the order of its axes."""
        if not _is_strided(node):
            return node in self._embedded and _keeps_storage(node)
        source = node.all_input_nodes[0]
        order = memory_order(traced(source))
        return source in self._embedded or order != tuple(sorted(order))

    def _refusal(self, node: Node) -> str | None:
        """Try the converter on the sizes that were traced, once for all layers that are alike."""
        if op_name(node) not in self._converters:
            return ""
        if _transfers(node):
            return "its tensors are on several devices"
        if self._needs_storage(node):
            return "as_strided sees how its tensor is stored"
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
