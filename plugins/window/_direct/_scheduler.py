"""Accept the convolutions that a direct kernel runs faster than a matrix product would."""

import math
from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import Constant, DeviceClass, Graph, Iota, Traits, View, product
from treadle.ops import Convolution, WeightGradient
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.window._direct._axes import GROUP
from treadle.plugins.window._direct._convolution import convolution_kernels
from treadle.plugins.window._direct._gradient import gradient_kernels
from treadle.plugins.window._direct._problem import Direct, Problem, problem_of
from treadle.plugins.window._direct._tiling import convolution_tiling, gradient_tiling
from treadle.schedule import Group

_FEW_FEATURES = 8  # in a group. Fewer leave most of a matrix product's lanes empty
_TRANSPOSES = 8  # vector FMAs that take as long as moving an element's channel there and back
# Enough features to repay packing the patches, and so few that `matmul` packs a block at a time.
_PRODUCT_FEATURES = range(64, 257)
# With the channels last, how many taps must read each pixel to repay staging it.
_DEPTHWISE_READS, _NARROW_READS = 10, 4
_SHORT_STRIDE = 2  # with a longer one, the patches hardly overlap
_MOST_PHASES = 1024  # each has totals of its own, in private memory


@attrs.frozen
class DirectConvolution(Scheduler):
    """Register tiles slide over a padded copy of a small box of the source, in any layout."""

    name: ClassVar[str] = "direct-convolution"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or len(group.opaque) != 1 or not isinstance(group.opaque[0], Direct):
            return "it is not one convolution, or gradient of one, with elementwise ops"
        if traits.device_class is not DeviceClass.CPU:
            return "it has no schedule for a GPU"
        node = group.opaque[0]
        if not node.windows or any(value.type.size == 0 for value in (*node.inputs, node.output())):
            return "it is empty, or has no window"
        if isinstance(node, WeightGradient):
            producers = Graph(group.graph.inputs, node.inputs).nodes
            if not all(isinstance(producer, View | Iota | Constant) for producer in producers):
                return "an operand would be computed again for each block of weights"
        problem = problem_of(group, node)
        return _obstacle(problem) or _rival(problem, traits) or group.epilogue_refusal(node)

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        assert isinstance(node, Direct)
        problem = problem_of(group, node)
        if isinstance(node, WeightGradient):
            yield gradient_kernels(problem, gradient_tiling(problem, traits))
        else:
            yield convolution_kernels(problem, convolution_tiling(problem, traits))


def _obstacle(problem: Problem) -> str | None:
    """Why the phases of a transposed convolution cannot be computed one by one."""
    strided = [axis.window for axis in problem.axes if axis.phases > 1]
    if any(window.dilation > 1 or not isinstance(window.before, int) for window in strided):
        return "a strided axis is dilated too, or has symbolic padding"
    if math.prod(window.stride for window in strided) > _MOST_PHASES:
        return f"its strides multiply to more than {_MOST_PHASES}"
    return None


def _rival(problem: Problem, traits: Traits) -> str | None:
    """Why another scheduler is faster, be it for the node or for its definition."""
    node, has_few_features = problem.node, problem.features < _FEW_FEATURES
    is_narrow = has_few_features or (isinstance(node, Convolution) and node.is_depthwise)
    if isinstance(node, Convolution) and node.channels_last:
        if not is_narrow:
            return "its features are last, and fill vectors"
        reads = problem.taps / math.prod(axis.stride for axis in problem.axes)
        least = _DEPTHWISE_READS if node.is_depthwise else _NARROW_READS
        return None if reads >= least else "it reads each pixel too seldom to repay a copy"
    if is_narrow:
        return None
    # A gradient as a matrix product may store a window's worth of numbers for each pixel. That is
    # not much more than the weights have if the pixels are few.
    pixels = product(axis.positions for axis in problem.axes if axis.place != GROUP)
    summed = problem.source.depth if problem.is_transposed else problem.features
    has_few_pixels = isinstance(pixels, int) and pixels <= 2 * summed
    if isinstance(node, WeightGradient):
        is_packed_in_blocks = isinstance(pixels, int) and problem.features in _PRODUCT_FEATURES
        is_product = has_few_pixels or is_packed_in_blocks or problem.is_flat
    elif problem.is_transposed:
        is_product = has_few_pixels and _wastes_lanes(problem, traits)
    else:
        is_product = problem.axes[-1].stride > _SHORT_STRIDE or _wastes_lanes(problem, traits)
    return "its features fill vectors better than its rows do" if is_product else None


def _wastes_lanes(problem: Problem, traits: Traits) -> bool:
    """Whether the lanes past the end of each row cost more than two transposes would."""
    width, lanes = problem.axes[-1].positions, traits.lanes(problem.dtype)
    if not isinstance(width, int):
        return False
    wasted = -width % lanes / width
    return problem.source.depth * problem.taps * wasted > _TRANSPOSES * lanes
