"""Describe the nodes of an fx graph as plain data, from the fake tensors that torch traced."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from treadle import UnsupportedError
from treadle.ir import DType, Input, TensorType
from treadle.plugins.torch._part import Port, Ref, Step, Tensor

Extent: TypeAlias = Callable[[Any], int | str]

_DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}
# The dtype is that of the result, and where a result lies is no concern of a converter's.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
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
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return str(node.target if is_op else getattr(node.target, "__name__", node.target))


def named(extent: Any) -> int | str:
    """An extent as a constant, or as a name that all equal ones share."""
    if not isinstance(extent, torch.SymInt):
        return int(extent)
    expression = extent.node.expr
    return int(expression) if expression.is_Integer else _spelled(expression)


def example(extent: Any) -> int:
    """An extent in the call that was traced. Unlike `int`, this adds no guard."""
    hint = extent.node.hint if isinstance(extent, torch.SymInt) else extent
    if hint is None:
        raise UnsupportedError("a size depends on the data")
    return int(hint)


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
    if value.layout != torch.strided or value.is_nested or value.is_neg():
        raise UnsupportedError("only plain strided tensors are supported")
    if value.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"tensors on {value.device.type} are not supported")
    return Tensor(_dtype(value.dtype), tuple(map(extent, value.shape)))


def is_integer(value: Any) -> bool:
    return isinstance(value, torch.SymInt) or type(value) is int


def stand_in(value: Any) -> Any:
    """What a converter would get for this result of a node, in the call that was traced."""
    if value is None or is_integer(value):
        return None if value is None else example(value)
    if isinstance(value, list | tuple):
        return [*map(stand_in, value)]
    tensor = describe(value, example)
    return Input(TensorType(tensor.dtype, tuple(map(int, tensor.shape)))).output()


def memory_order(value: torch.Tensor) -> tuple[int, ...]:
    """The axes from the widest stride to the narrowest. One that takes no room keeps its place."""
    order = list(range(value.ndim))
    strides = [*map(example, value.stride())]
    moving = [axis for axis in order if example(value.shape[axis]) > 1 and strides[axis]]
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
    return Port(node.name, describe(value), order)


def step(node: Node, extent: Extent = named, name: Callable[[Node], str] = str) -> Step:
    """The node with its defaults filled in. `name` tells what to call the nodes that it reads."""

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(plain, argument))
        if isinstance(argument, complex):
            raise UnsupportedError("complex numbers are not supported")
        if isinstance(argument, torch.dtype):
            return _dtype(argument)
        return Ref(name(argument)) if isinstance(argument, Node) else argument

    if not isinstance(op := node.target, torch._ops.OpOverload):
        return Step(op_name(node), plain(node.args), (), (), False)
    arguments, keywords = list(node.args), []
    for parameter in op._schema.arguments[len(arguments) :]:
        given = node.kwargs.get(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            arguments.append(given)
        elif op.namespace != "aten" or parameter.name not in _PLACEMENT:
            keywords.append((parameter.name, plain(given)))
    is_list = isinstance(value := traced(node), list | tuple)
    results = value if is_list else [] if is_integer(value) else [value]
    described = tuple(None if result is None else describe(result, extent) for result in results)
    on_cpu = all(tensor.device.type == "cpu" for tensor in tensors_of(node))
    return Step(str(op), plain(arguments), tuple(keywords), described, is_list, on_cpu=on_cpu)
