"""The ops that torch spells in simpler ones before Treadle sees them."""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.utils._pytree import tree_map_only

from treadle.plugins.torch._decomposing._draws import draw_decompositions
from treadle.plugins.torch._decomposing._losses import at_targets_only, keeping_nan
from treadle.plugins.torch._decomposing._resize import resize_decompositions
from treadle.plugins.torch._describe import memory_order
from treadle.plugins.torch._probe import shares_memory, tensors_in

aten = torch.ops.aten

# Each of these leads to ops that have converters. Tracing a decomposition is slow, so the ops
# that networks repeat in every layer have a converter instead.
_NAMES = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _chunk_cat _euclidean_dist _fused_rms_norm
    _fused_rms_norm_backward _log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_functional _prelu_kernel _prelu_kernel_backward _reshape_alias
    _softmax_backward_data _unsafe_masked_index _unsafe_masked_index_put_accumulate
    _weight_norm_interface addcdiv addcmul addmv addr affine_grid_generator alias_copy aminmax
    batch_norm_backward binary_cross_entropy_backward
    binary_cross_entropy_with_logits block_diag celu channel_shuffle count_nonzero
    cudnn_batch_norm cudnn_batch_norm_backward deg2rad diag_embed diagonal_backward diagonal_copy
    dist elu elu_backward embedding_dense_backward empty_like expand_copy eye frac gelu_backward glu
    glu_backward hardshrink hardsigmoid_backward hardswish_backward
    hardtanh_backward heaviside huber_loss huber_loss_backward index_add index_copy
    index_fill isin isneginf isposinf leaky_relu_backward lerp linalg_cross linalg_vector_norm
    linspace log_sigmoid_backward log_sigmoid_forward logaddexp logaddexp2 logit logit_backward
    logspace mish mish_backward mse_loss mse_loss_backward nan_to_num nansum
    narrow_copy native_batch_norm native_batch_norm_backward native_dropout_backward
    native_group_norm_backward native_layer_norm_backward new_empty new_empty_strided
    nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward norm permute_copy
    pixel_shuffle pixel_unshuffle rad2deg
    renorm rot90 select_backward sigmoid_backward silu_backward sinc
    slice_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
    softplus softplus_backward softshrink special_entr special_xlog1py split_with_sizes_copy
    squeeze_copy t_copy tanh_backward threshold threshold_backward trace transpose_copy unbind_copy
    unfold_backward unfold_copy unsafe_split unsafe_split_with_sizes unsqueeze_copy xlogy
    tril_indices triu_indices
"""


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask is drawn as eager torch draws it on a CPU, and does not wait for `x`."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    # Eager torch draws in the order of memory, and the functional op in that of the axes.
    order = memory_order(blank := torch.empty_like(x, dtype=torch.bool))
    if order == tuple(range(x.ndim)):
        kept = aten.bernoulli.p(blank, 1 - p)
    else:
        blank = torch.empty([x.shape[axis] for axis in order], dtype=torch.bool, device=x.device)
        kept = aten.bernoulli.p(blank, 1 - p).permute([*map(order.index, range(x.ndim))])
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


def _indexing(decompose: Callable[..., Any], *, from_end: bool) -> Callable[..., Any]:
    """`index_add` and `index_copy` refuse a negative index, and their decompositions do not.

    `index_fill` takes one, and decomposes to `index_copy`.
    """

    def checked(x: torch.Tensor, axis: int, index: torch.Tensor, *rest: Any, **options: Any) -> Any:
        extent = x.shape[axis] if x.ndim else 1
        places = torch.where(index < 0, index + extent if from_end else extent, index)
        return decompose(x, axis, places, *rest, **options)

    return checked


def _spacing(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """For integers, the decomposition of `linspace` rounds other than eager torch does."""

    def of_floats(*bounds: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
        if dtype and not (dtype.is_floating_point or dtype.is_complex):
            return NotImplemented
        return decompose(*bounds, dtype=dtype, **options)

    return of_floats


def _comparing_in_float32(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """These CPU kernels widen a 16-bit tensor, where `x <= 0.3` would round the number instead."""

    def widened(x: torch.Tensor, *rest: Any) -> Any:
        if x.device.type != "cpu" or x.dtype not in (torch.float16, torch.bfloat16):
            return decompose(x, *rest)
        wide = (y.float() if isinstance(y, torch.Tensor) else y for y in (x, *rest))
        return decompose(*wide).to(x.dtype)

    return widened


def _logit(decompose: Callable[..., Any], *, is_gradient: bool) -> Callable[..., Any]:
    """The CPU kernels work out their bounds, `eps` and `1 - eps`, in the dtype of the tensor."""

    def bounded(*arguments: Any) -> Any:
        count = 2 if is_gradient else 1
        tensors, (eps,) = arguments[:count], arguments[count:] or [None]
        x = tensors[-1]
        if eps is None or eps < 0 or x.device.type != "cpu" or not x.is_floating_point():
            return decompose(*arguments)
        low = x.new_full((), eps)
        high = 1 - low
        if is_gradient:
            return torch.where((x < low) | (x > high), 0, decompose(*tensors))
        return decompose(torch.where(x < low, low, torch.where(x > high, high, x)))

    return bounded


def _shrink_gradient(gradient: torch.Tensor, x: torch.Tensor, limit: float) -> torch.Tensor:
    return torch.where(x.abs() <= limit, 0, gradient)


def _copying(op: Any, decompose: Callable[..., Any]) -> Callable[..., Any]:
    """A decomposition that has nothing to do may give back its argument. Only a view may."""

    def fresh(*arguments: Any, **options: Any) -> Any:
        given = [x for x in tensors_in((arguments, options)) if x.layout == torch.strided]

        def own(result: torch.Tensor) -> torch.Tensor:
            return result.clone() if any(shares_memory(result, x) for x in given) else result

        return tree_map_only(torch.Tensor, own, decompose(*arguments, **options))

    may_alias = any(result.alias_info for result in op._schema.returns)
    return decompose if may_alias or "unsafe_split" in str(op) else fresh


@functools.cache
def _all() -> dict[Any, Callable[..., Any]]:
    packets = [getattr(aten, name) for name in _NAMES.split() if hasattr(aten, name)]
    found = get_decompositions(packets)
    for op in (aten.index_add.default, aten.index_copy.default):
        found[op] = _indexing(found[op], from_end=False)
    for op in (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor):
        found[op] = _indexing(found[op], from_end=True)
    for op in [op for op in found if op.overloadpacket is aten.linspace]:
        found[op] = _spacing(found[op])
    for packet in (
        aten.threshold,
        aten.threshold_backward,
        aten.hardtanh_backward,
        aten.softshrink,
    ):
        found[packet.default] = _comparing_in_float32(found[packet.default])
    for op, is_gradient in ((aten.logit.default, False), (aten.logit_backward.default, True)):
        found[op] = _logit(found[op], is_gradient=is_gradient)
    op = aten.smooth_l1_loss_backward.default
    found[op] = keeping_nan(found[op])
    for op in (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default):
        found[op] = at_targets_only(found[op])
    found[aten.hardshrink_backward.default] = _shrink_gradient
    found[aten.softshrink_backward.default] = _shrink_gradient
    found[aten.native_dropout.default] = _dropout
    found |= draw_decompositions()
    found |= resize_decompositions()
    return {op: _copying(op, decompose) for op, decompose in found.items()}


def decompositions(converted: Container[str]) -> dict[Any, Callable[..., Any]]:
    """By op. One that has a converter, such as a plugin's, stays whole."""
    return {op: function for op, function in _all().items() if str(op) not in converted}
