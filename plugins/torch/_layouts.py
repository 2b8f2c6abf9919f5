"""Give the result of each op in Dynamo's graph the strides and aliasing of eager mode.

This happens while torch traces the graph, and adds nothing where the trace already agrees. It
covers CPU tensors: on a GPU, an op that rejects its dummy arguments would end the CUDA context.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from treadle.plugins.torch._describe import attribute, example, memory_order
from treadle.plugins.torch._probe import Layout, Probe, shares_memory, tensors_in

# Their functions have no effect but on their arguments and on the generator.
_MODULES = {
    "_operator",
    "torch",
    "torch._C._fft",
    "torch._C._linalg",
    "torch._C._nn",
    "torch._C._special",
    "torch._ops.aten",
    "torch.functional",
    "torch.nn.functional",
}
# For a permuted argument, their meta functions give other strides than their CPU kernels. They
# were found by comparing the two on the samples of torch's OpInfo database.
_MISTRACED = """
    _native_batch_norm_legit _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training
    channel_shuffle copysign.Tensor floor_divide heaviside ldexp.Tensor log_sigmoid_forward
    logaddexp logical_and logical_or logical_xor max_unpool2d nll_loss2d_forward
    normal.Tensor_Tensor reflection_pad3d replication_pad3d special_xlog1py xlogy.Tensor
"""
_WITH_BODIES = ("tag_activation_checkpoint", "cond", "while_loop", "scan", "map_impl")
_in_backend = ContextVar("in_backend", default=False)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (FunctionalTensor, FakeTensor)
        and tensor.device.type == "cpu"
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def _blank(traced: torch.Tensor, eager: Layout) -> torch.Tensor | None:
    """An empty tensor with eager's strides, or None if `traced` has them."""
    is_static = all(isinstance(n, int) for n in (*traced.shape, *traced.stride()))
    if is_static and tuple(traced.shape) == eager.shape:
        if traced.stride() == eager.strides:
            return None
        return traced.new_empty_strided(eager.shape, eager.strides)
    steps = zip(traced.shape, traced.stride(), strict=True)
    is_expanded = any(example(n) > 1 and example(stride) == 0 for n, stride in steps)
    if memory_order(traced) == eager.order and not is_expanded:
        return None
    return torch.empty_permuted(traced.shape, eager.order, dtype=traced.dtype, device=traced.device)


def _like_eager(traced: torch.Tensor, eager: Layout, given: Sequence[torch.Tensor]) -> torch.Tensor:
    is_shared = any(shares_memory(traced, x) for x in given)
    if eager.same_as is not None and not is_shared:
        argument = given[eager.same_as]
        if argument.dtype == traced.dtype and argument.shape == traced.shape:
            return argument
    # Where a view of an argument lies depends on its sizes, which the probe may have changed.
    if eager.is_shared or is_shared:
        return traced
    blank = _blank(traced, eager)
    return traced if blank is None else blank.copy_(traced)


def _conforming(op: Callable[..., Any], probe: Probe) -> Callable[..., Any]:
    def like_eager(*arguments: Any, **keywords: Any) -> Any:
        traced = op(*arguments, **keywords)
        if op is operator.getitem and isinstance(arguments[0], tuple | list):
            return traced  # to probe all of a split for each part would take quadratic time
        given, results = tensors_in((arguments, keywords)), tensors_in(traced)
        if not given or not all(map(_is_plain, given + results)):
            return traced
        if (layouts := probe.layouts(op, arguments, keywords, traced)) is None:
            return traced
        changed = (_like_eager(*pair, given) for pair in zip(results, layouts, strict=True))
        return pytree.tree_map_only(torch.Tensor, lambda _: next(changed), traced)

    return like_eager


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *arguments, **keywords: getattr(owner, name)(*arguments, **keywords)


def _torch_op(node: Node) -> Callable[..., Any] | None:
    """What the node calls, if that is one of torch's own ops and gives tensors."""
    if not tensors_in(node.meta.get("example_value")):
        return None
    if isinstance(node.target, str):
        return _method(node.target) if node.op == "call_method" else None
    return node.target if getattr(node.target, "__module__", None) in _MODULES else None


def keep_eager_layouts(module: GraphModule) -> None:
    """Wrap the ops of a graph that Dynamo captured, and those in its bodies."""
    probe, pending = Probe(), [module]
    for graph_module in pending:
        for node in graph_module.graph.nodes:
            if getattr(node.target, "__name__", None) in _WITH_BODIES:
                held = map(attribute, node.all_input_nodes)
                pending += [body for body in held if isinstance(body, GraphModule)]
            elif op := _torch_op(node):
                node.op, node.target = "call_function", _conforming(op, probe)
        graph_module.recompile()


@contextlib.contextmanager
def corrected_fake_tensors() -> Iterator[None]:
    """For the backend's own tracing, some of which happens after Dynamo has finished."""
    token = _in_backend.set(True)
    try:
        yield
    finally:
        _in_backend.reset(token)


def is_tracing_for(backend: Callable[..., Any]) -> bool:
    """Whether the backend itself is tracing, or Dynamo on its behalf."""
    if _in_backend.get():
        return True
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    wrapper = tracer.output.compiler_fn if tracer else None
    return getattr(wrapper, "compiler_fn", None) is backend


def _fake_like_eager(
    backend: Callable[..., Any],
    probe: Probe,
    mode: FakeTensorMode,
    op: Any,
    types: Any,
    arguments: Any,
    keywords: Any,
) -> Any:
    traced = mode.__torch_dispatch__(op, types, arguments, keywords)
    # Other backends decompose these ops, and count on the strides that torch traces for them.
    if not is_tracing_for(backend):
        return traced
    given, results = tensors_in(arguments), tensors_in(traced)
    if not all(map(_is_plain, given + results)) or has_free_unbacked_symbols(given):
        return traced
    if all(memory_order(x) == tuple(range(x.ndim)) for x in given):
        return traced
    if (layouts := probe.layouts(op, arguments, keywords, traced)) is None:
        return traced
    with mode:
        blanks = [_blank(*pair) for pair in zip(results, layouts, strict=True)]
    changed = (x if blank is None else blank for x, blank in zip(results, blanks, strict=True))
    return pytree.tree_map_only(torch.Tensor, lambda _: next(changed), traced)


def _fake_runs(mode: FakeTensorMode, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """torch traces `unique_consecutive` along the axis -1 with a result of the wrong rank."""
    x, *options = arguments
    if len(options) == 3 and options[2] == -1 and x.ndim:
        arguments = x, *options[:2], x.ndim - 1
    return mode.__torch_dispatch__(op, types, arguments, keywords)


def correct_fake_tensors(backend: Callable[..., Any]) -> None:
    """Dynamo runs each op on fake tensors first, and would reject a `view` that eager allows."""
    rule = functools.partial(_fake_like_eager, backend, Probe())
    for name in _MISTRACED.split():
        torch.library.register_torch_dispatch(f"aten::{name}", FakeTensorMode, rule)
    torch.library.register_torch_dispatch("aten::unique_consecutive", FakeTensorMode, _fake_runs)
