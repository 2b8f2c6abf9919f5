"""Trace the ops that torch would replace before autograd as eager mode runs them.

When it traces, torch swaps some kernels for Python versions, which no backend's decompositions can
override. These ones differ from eager mode: dropout copies its input, resizes round their scales
otherwise, the shrinks have other gradients at their thresholds, and a margin loss counts a NaN. The
fused ops of an encoder layer are spelled out at the same stage, where autocast still applies to
their steps.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size

from treadle.plugins.torch._decomposing._encoder import encoder_ops
from treadle.plugins.torch._decomposing._losses import multi_margin_loss
from treadle.plugins.torch._decomposing._recurrent import onednn_layer
from treadle.plugins.torch._decomposing._resize import RESIZES

aten = torch.ops.aten

_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _dropout(x: torch.Tensor, p: float, train: bool) -> Any:
    if not train or p == 0:
        return x
    if x.device.type == "cpu" and x.dtype in (torch.float16, torch.bfloat16):
        return x * aten.native_dropout(torch.ones_like(x), p, train)[0]  # eager rounds the scale
    return aten.native_dropout(x, p, train)[0]


def _resize(op: Any, x: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> Any:
    """From a size or from scales. Eager torch's version cannot take symbolic sizes."""
    *align_corners, scales = rest
    size = upsample_compute_output_size(x.shape, size, scales)
    return op(x, size, *align_corners, *(scales or ()))


def _replacements(converted: Container[str]) -> dict[Any, Callable[..., Any] | None]:
    """None stands for no Python version, so that the op stays whole and has eager's gradient."""
    table: dict[Any, Callable[..., Any] | None] = {
        aten.dropout.default: _dropout,
        aten.hardshrink.default: None,
        aten.softshrink.default: None,
        aten.multi_margin_loss.default: multi_margin_loss,
        aten.mkldnn_rnn_layer.default: onednn_layer,
    }
    for name in RESIZES:
        packet = getattr(aten, name)
        table[packet.default] = None
        table[packet.vec] = functools.partial(_resize, packet.default)
    # An op that a plugin converts stays whole.
    return table | {op: steps for op, steps in encoder_ops().items() if str(op) not in converted}


def _install(op: Any, kernels: dict[Any, Any]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()


@contextlib.contextmanager
def eager_composites(converted: Container[str]) -> Iterator[None]:
    """Only tracing reads these tables, and Dynamo lets one thread trace at a time."""
    with contextlib.ExitStack() as restore:
        for op, replacement in _replacements(converted).items():
            restore.callback(_install, op, dict(op.py_kernels))
            kernels = {key: kernel for key, kernel in op.py_kernels.items() if key not in _KEYS}
            if replacement:
                kernels.update(dict.fromkeys(_KEYS, replacement))
            _install(op, kernels)
        yield
