"""Decide who runs each node of an ATen graph: a compiled part, or torch."""

import enum
import operator
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from treadle.plugins.torch._describe import (
    ITEM,
    attribute,
    depends_on_data,
    fills_storage,
    is_integer,
    is_size,
    is_view,
    memory_order,
    op_name,
    tensors_of,
    traced,
)
from treadle.plugins.torch._mutations import COPY, mutates
from treadle.plugins.torch._numbers import ARITHMETIC, LOGIC
from treadle.plugins.torch._steps import ASSERTION, Converters
from treadle.plugins.torch._trial import Trial

# They hand over a number, check something, or allocate: there is nothing to compile.
_BOOKKEEPING = ("aten._local_scalar_dense.", "aten._assert", "aten.sym_", "profiler.")
# Of their tensor, they read only the shape.
_DRAWS_LIKE = tuple(
    f"aten.{name}"
    for name in "rand_like. randn_like. randint_like. bernoulli.p uniform. normal_functional."
    " exponential. cauchy. geometric. log_normal. random.".split()
)
# In a checkpoint.
_REPLAYED_DRAWS = ("higher_order.run_and_save_rng_state.", "higher_order.run_with_rng_state.")


class Role(enum.Enum):
    COMPILED = enum.auto()
    FREE = enum.auto()
    """A view, or arithmetic on sizes. Whoever needs it gets a copy, torch included."""
    TORCH = enum.auto()


def _draws(node: Node) -> bool:
    """Whether it only takes numbers from torch's generator, which is what makes seeds work."""
    if op_name(node).startswith(_REPLAYED_DRAWS):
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
    if not any(map(_is_strided, graph.nodes)):
        return found
    for node in graph.nodes:
        inherits = (is_view(node) or _keeps_storage(node)) and node.all_input_nodes[0] in found
        if inherits or not all(map(fills_storage, tensors_of(node))):
            found.add(node)
    return found


def _needs_storage(node: Node, embedded: set[Node]) -> bool:
    """A part has only a tensor's elements, which it counts in the order of its axes."""
    if not _is_strided(node):
        return node in embedded and _keeps_storage(node)
    source = node.all_input_nodes[0]
    order = memory_order(traced(source))
    is_unchecked = depends_on_data([*map(traced, node.all_input_nodes)])
    return is_unchecked or source in embedded or order != tuple(sorted(order))


def _is_lazy(node: Node) -> bool:
    """Whether its memory holds the conjugates or the negatives of its elements."""
    return any(x.is_conj() or x.is_neg() for x in tensors_of(node))


def _is_python(node: Node) -> bool:
    return not isinstance(node.target, torch._ops.OperatorBase) and not tensors_of(node)


def _is_exact(node: Node) -> bool:
    """Whether it computes with Python's integers or bools, in a way that a part can."""
    result, operands = traced(node), [*map(traced, node.all_input_nodes)]
    if op_name(node) in LOGIC:
        return isinstance(result, torch.SymBool | bool)
    return (
        op_name(node) in ARITHMETIC
        and (is_integer(result) or isinstance(result, torch.SymBool | bool))
        and all(map(is_integer, operands))
        and not any(isinstance(argument, float) for argument in node.args)
    )


def _obstacle(node: Node, converters: Converters, embedded: set[Node]) -> str | None:
    """What keeps an op from being compiled, whatever its converter says. It may be blank."""
    if op_name(node) not in converters and op_name(node) != ASSERTION:
        return ""
    if _transfers(node):
        return "its tensors are on several devices"
    if _needs_storage(node, embedded):
        return "as_strided sees how its tensor is stored"
    bodies = [held for n in node.all_input_nodes if isinstance(held := attribute(n), GraphModule)]
    for body in bodies:
        stored = _embedded(body.graph)
        for inner in body.graph.nodes:
            if inner.op != "call_function" or inner.target is operator.getitem:
                continue
            reason = _obstacle(inner, converters, stored)
            if mutates(inner):
                return f"it holds {_shown_name(inner)}"
            if reason is not None and not (_is_python(inner) and _is_exact(inner)):
                return f"it holds {_shown_name(inner)}" + (f": {reason}" if reason else "")
    return None


def _shown_name(node: Node) -> str:
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return op_name(node)
    return str(node.args[1] if node.target.name() == "with_effects" else node.target.name())


class Roles(dict[Node, Role]):
    """The role of each node. `lacking` has the ops that fall to torch, with the reason."""

    def __init__(self, graph: torch.fx.Graph, converters: Converters) -> None:
        self._converters, self._trial = converters, Trial(converters)
        self.lacking: dict[str, str] = {}
        self._embedded = _embedded(graph)
        for node in graph.nodes:
            self[node] = self._role(node)

    def behind(self, nodes: Iterable[Node]) -> set[Node]:
        """The nodes, and all that they read through free ones."""
        found, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += node.all_input_nodes if self[node] is Role.FREE else ()
        return found

    def _lazy_port(self, node: Node) -> str | None:
        """A part can take the view that `conj()` gives, but cannot be handed one, or give one."""
        ports = [source for source in node.all_input_nodes if self[source] is not Role.FREE]
        is_lazy = any(map(_is_lazy, ports)) or (_is_lazy(node) and not is_view(node))
        return "only plain strided tensors are supported" if is_lazy else None

    def _role(self, node: Node) -> Role:
        name = op_name(node)
        if node.op != "call_function":
            return Role.FREE if isinstance(attribute(node), GraphModule) else Role.TORCH
        if node.target is operator.getitem:
            role = self[node.all_input_nodes[0]]
            if role is not Role.TORCH and depends_on_data(traced(node)):
                self._trial.refusal(node)  # for the result that it keeps
            return role
        if _is_python(node):
            is_free = _is_exact(node) and self._trial.refusal(node) is None
            return Role.FREE if is_free else Role.TORCH
        if _draws(node) or (_is_blank(node) and all(map(_draws, node.users))):
            return Role.TORCH
        if name == "aten._to_copy.default" and _transfers(node):
            return Role.TORCH
        if name == COPY:  # to an argument. `partition` may yet give it to a part
            return Role.TORCH
        if name == ITEM and not is_size(node):  # a size cannot hold every int64, nor any float
            return Role.TORCH
        is_free = is_view(node) or name.startswith(_BOOKKEEPING)
        if (reason := _obstacle(node, self._converters, self._embedded)) is None:
            reason = self._lazy_port(node) or self._trial.refusal(node)
        if reason is not None:
            if not is_free:
                self.lacking.setdefault(_shown_name(node), reason)
            return Role.TORCH
        if name == ASSERTION:  # it runs where its sizes come from
            sources = map(self.get, self.behind(node.all_input_nodes))
            return Role.COMPILED if Role.COMPILED in sources else Role.TORCH
        return Role.FREE if is_free and name != ITEM else Role.COMPILED
