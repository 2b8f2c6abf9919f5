"""Trace each layer of an RNN, a GRU or an LSTM as one op, where it needs no gradient.

torch would trace every time step, in Dynamo and again before autograd, and so fix the length. Its
version also omits the dropout between layers.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

aten = torch.ops.aten

_KINDS = ("rnn_tanh", "rnn_relu", "gru", "lstm")
_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
_LSTM = 2  # oneDNN's number for that kind


def _one_layer(
    op: Callable[..., Sequence[Tensor]],
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    bidirectional: bool,
) -> Sequence[Tensor]:
    hidden = state if len(state) > 1 else state[0]
    return op(x, hidden, weights, has_biases, 1, 0.0, False, bidirectional, False)


def _eager_layer(
    kind: str,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    bidirectional: bool,
) -> list[Tensor]:
    """Time is the first axis. This runs only if Treadle refuses the layer, as for complex ones."""
    results = _one_layer(getattr(torch, kind), x, state, weights, has_biases, bidirectional)
    return [result.contiguous() for result in results]


def _fake_layer(kind: str, x: Tensor, state: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    sides, _, width = state[0].shape
    return [x.new_empty(*x.shape[:2], sides * width), *(x.new_empty(old.shape) for old in state)]


_whole_layer = torch.library.custom_op("treadle::recurrent_layer", _eager_layer, mutates_args=())
_whole_layer.register_fake(_fake_layer)


def _is_plain(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Whether the layer may stay whole. Otherwise torch's steps give gradients, casts or errors."""
    tensors = [x, *state, *weights]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False
    if torch.is_autocast_enabled(x.device.type) or any(t.dtype != x.dtype for t in tensors):
        return False
    return x.ndim == 3 and all(old.ndim == 3 and old.shape[1] == x.shape[1] for old in state)


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """torch would choose its fused LSTM even where the weights need gradients."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _layers(
    kind: str,
    unrolled: Callable[..., Sequence[Tensor]],
    x: Tensor,
    hidden: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    sides, each, finals = 2 if bidirectional else 1, len(weights) // count, []
    x = x.transpose(0, 1) if batch_first else x
    torch._check(x.shape[0] > 0, lambda: "Expected sequence length to be larger than 0 in RNN")
    for layer in range(count):
        if layer and train and dropout:
            x = torch.dropout(x, dropout, train)
        state = [old[layer * sides : (layer + 1) * sides] for old in states]
        own = weights[layer * each : (layer + 1) * each]
        if _is_plain(x, state, own):
            x, *last = _whole_layer(kind, x, state, own, has_biases, bidirectional)
        else:
            with _without_onednn():
                x, *last = _one_layer(unrolled, x, state, own, has_biases, bidirectional)
        finals.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def onednn_layer(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """`mkldnn_rnn_layer`, which an exported and decomposed LSTM holds."""
    *weights, hidden, memory = arguments[:6]
    backward, batch_sizes, kind, _, _, has_biases, _, batch_first, _ = arguments[6:]
    if batch_sizes or kind != _LSTM or batch_first:
        raise NotImplementedError("mkldnn_rnn_layer is traced only as torch's own LSTM calls it")
    state = [old.reshape(1, *old.shape[-2:]) for old in (hidden, memory)]
    own = weights if has_biases else weights[:2]
    source = x.flip(0) if backward else x
    every, *last = _one_layer(aten.lstm.input, source, state, own, has_biases, False)
    final = (new.reshape(old.shape) for new, old in zip(last, (hidden, memory), strict=True))
    return every.flip(0) if backward else every, *final, x.new_empty(0, dtype=torch.uint8)


def _chosen(is_wanted: Callable[[], bool], kind: str, theirs: Any, *arguments: Any) -> Any:
    return _layers(kind, theirs, *arguments) if is_wanted() else theirs(*arguments)


def keep_layers_whole(is_wanted: Callable[[], bool]) -> None:
    """From now on, whenever `is_wanted()`. Only tracing reads the tables that this changes."""
    for kind in _KINDS:
        op = getattr(aten, kind).input
        for key in _KEYS:
            op.py_kernels[key] = functools.partial(_chosen, is_wanted, kind, op.py_kernels[key])
        op._dispatch_cache.clear()
