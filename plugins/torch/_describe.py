"""Describe the nodes of an fx graph as plain data, from the fake tensors that torch traced."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from treadle import UnsupportedError
from treadle.ir import Array, DType
from treadle.plugins.torch._part import Port
from treadle.plugins.torch._steps import ASSERTION, CONSTANT, Body, Integer, Ref, Step, Tensor

Extent: TypeAlias = Callable[[Any], int | str]

ITEM = "aten._local_scalar_dense.default"
_DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}
# The dtype is that of the result, and where a result lies is no concern of a converter's.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_TYPICAL_COUNT = 64  # any that keeps the strides of a tensor apart would do
_spelled = functools.lru_cache(4096)(str)  # SymPy prints slowly


def traced(node: Node) -> Any:
    """The fake tensor, symbolic number or list that stands for the node's result."""
    return node.meta.get("val")


def trace_missing(graph: torch.fx.Graph) -> None:
    """torch adds some nodes after tracing, such as the draws that a checkpoint repeats."""
    mode = detect_fake_mode([*map(traced, graph.nodes)])
    for node in graph.nodes:
        if mode and node.op == "call_function" and "val" not in node.meta and node.users:
            arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), traced)
            with mode:
                node.meta["val"] = node.target(*arguments, **keywords)


def tensors_of(node: Node) -> list[torch.Tensor]:
    results = value if isinstance(value := traced(node), list | tuple) else [value]
    return [result for result in results if isinstance(result, torch.Tensor)]


def op_name(node: Node) -> str:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return f"higher_order.{node.target.name()}.default"
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return str(node.target if is_op else getattr(node.target, "__name__", node.target))


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or op_name(node) == "aten._unsafe_view.default"


def named(extent: Any) -> int | str:
    """An extent as a constant, or as a name that all equal ones share."""
    if not isinstance(extent, torch.SymInt):
        return int(extent)
    expression = extent.node.expr
    return int(expression) if expression.is_Integer else _spelled(expression)


def example(extent: Any) -> int:
    """An extent in the call that was traced. Unlike `int`, this adds no guard."""
    if not isinstance(extent, torch.SymInt):
        return int(extent)
    if extent.node.hint is not None:
        return int(extent.node.hint)
    if has_free_unbacked_symbols(extent):
        raise UnsupportedError("a size depends on the data")
    return _evaluated(extent)  # an assertion has made it equal to a known size


def _evaluated(extent: torch.SymInt) -> int:
    expression, known = extent.node.expr, extent.node.shape_env.backed_var_to_val
    symbols = expression.free_symbols
    return int(expression.subs({symbol: known.get(symbol, _TYPICAL_COUNT) for symbol in symbols}))


def depends_on_data(value: Any) -> bool:
    """Whether a traced result has what torch calls an unbacked symbol."""
    if isinstance(value, list | tuple):
        return any(map(depends_on_data, value))
    is_traced = isinstance(value, torch.Tensor | torch.SymInt | torch.SymBool)
    return is_traced and has_free_unbacked_symbols(value)


def _typical(extent: Any) -> int:
    """Like `example`, with a made-up count for whatever the data decides."""
    is_known = not isinstance(extent, torch.SymInt) or extent.node.hint is not None
    return (
        example(extent) if is_known or not depends_on_data(extent) else max(_evaluated(extent), 2)
    )


def _dtype(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"{dtype} is not supported")
    return _DTYPES[dtype]


def describe(value: Any, extent: Extent = named) -> Tensor:
    """A tensor's type. A symbolic float or bool counts as one of rank 0."""
    if isinstance(value, torch.SymFloat | torch.SymBool | float | bool):
        return Tensor(
            DType.FLOAT64 if isinstance(value, torch.SymFloat | float) else DType.BOOL, ()
        )
    if not isinstance(value, torch.Tensor):
        raise UnsupportedError(f"a {type(value).__name__} is not supported")
    if value.layout != torch.strided or value.is_nested:
        raise UnsupportedError("only plain strided tensors are supported")
    if value.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"tensors on {value.device.type} are not supported")
    return Tensor(_dtype(value.dtype), tuple(map(extent, value.shape)))


def is_integer(value: Any) -> bool:
    return isinstance(value, torch.SymInt) or type(value) is int


def memory_order(value: torch.Tensor) -> tuple[int, ...]:
    """The axes from the widest stride to the narrowest. One that takes no room keeps its place."""
    order = list(range(value.ndim))
    strides = [*map(_typical, value.stride())]
    moving = [axis for axis in order if _typical(value.shape[axis]) > 1 and strides[axis]]
    for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True):
        order[place] = axis
    return tuple(order)


def fills_storage(value: torch.Tensor) -> bool:
    """Whether each element of its storage is one element of its own."""
    if value.layout != torch.strided or has_free_unbacked_symbols(value):
        return False
    span = 1
    for axis in reversed(memory_order(value)):
        if named(value.shape[axis]) != 1 and named(value.stride(axis)) != named(span):
            return False
        span *= value.shape[axis]
    return named(value.untyped_storage().nbytes()) == named(span * value.element_size())


def port(node: Node) -> Port:
    value = traced(node)
    order = memory_order(value) if isinstance(value, torch.Tensor) else ()
    return Port(node.name, Tensor(DType.INT64, ()) if is_integer(value) else describe(value), order)


def is_size(node: Node) -> bool:
    """Whether the graph asserts that this integer is not negative."""
    return any(
        test.target in (operator.ge, operator.gt)
        and isinstance(bound := test.args[1], int)
        and bound >= 0
        and any(op_name(user) == ASSERTION for user in test.users)
        for test in node.users
    )


def attribute(node: Node) -> Any:
    """What a `get_attr` node stands for: a body or a constant tensor. None for any other node."""
    if node.op != "get_attr":
        return None
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _result(value: Any, extent: Extent, *, signed: bool = True) -> Tensor | Integer:
    return Integer(extent(value), signed) if is_integer(value) else describe(value, extent)


def _body(module: GraphModule, extent: Extent) -> Body:
    *nodes, last = module.graph.nodes
    inputs = {n.name: _result(traced(n), extent) for n in nodes if n.op == "placeholder"}
    steps = {node.name: step(node, extent) for node in nodes if node.name not in inputs}
    outputs = (Ref(x.name) if isinstance(x, Node) else x for x in tree_leaves(last.args))
    return Body(inputs, steps, tuple(outputs))


def _constant(tensor: torch.Tensor) -> Array:
    dtype = describe(tensor).dtype
    with unset_fake_temporarily():
        return np.array(tensor.tolist(), dtype.numpy).reshape(tensor.shape)


def _unused(node: Node) -> tuple[int, ...]:
    results = traced(node)
    if not isinstance(results, list | tuple):
        return ()
    if any(user.target is not operator.getitem for user in node.users):
        return ()
    read = {user.args[1] for user in node.users if user.users}
    return tuple(k for k in range(len(results)) if k not in read)


def _symbolic_axes(argument: Any) -> tuple[int, ...]:
    shape = getattr(traced(argument), "shape", ()) if isinstance(argument, Node) else ()
    return tuple(k for k in range(-len(shape), 0) if isinstance(named(shape[k]), str))


def step(node: Node, extent: Extent = named, name: Callable[[Node], str] = str) -> Step:
    """The node with its defaults filled in. `name` tells what to call the nodes that it reads."""

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(plain, argument))
        if isinstance(argument, torch.dtype):
            return _dtype(argument)
        return Ref(name(argument)) if isinstance(argument, Node) else argument

    if (held := attribute(node)) is not None:
        is_body = isinstance(held, GraphModule)
        return Step(CONSTANT, (_body(held, extent) if is_body else _constant(held),))
    if not isinstance(op := node.target, torch._ops.OperatorBase):
        return Step(op_name(node), plain(node.args))
    arguments, keywords = list(node.args), []
    if isinstance(op, torch._ops.OpOverload):
        for parameter in op._schema.arguments[len(arguments) :]:
            given = node.kwargs.get(parameter.name, parameter.default_value)
            if not parameter.kwarg_only:
                arguments.append(given)
            elif op.namespace != "aten" or parameter.name not in _PLACEMENT:
                keywords.append((parameter.name, plain(given)))
    elif any(node.kwargs.values()):
        raise UnsupportedError(f"it has the options {', '.join(node.kwargs)}")
    is_list = isinstance(value := traced(node), list | tuple)
    results = value if is_list else [] if is_integer(value) and op_name(node) != ITEM else [value]
    signed = not is_size(node)
    described = tuple(None if x is None else _result(x, extent, signed=signed) for x in results)
    return Step(
        op_name(node),
        plain(arguments),
        tuple(keywords),
        described,
        is_list,
        on_cpu=all(tensor.device.type == "cpu" for tensor in tensors_of(node)),
        unused=_unused(node),
        symbolic_axes=_symbolic_axes(arguments[0] if arguments else None),
    )
