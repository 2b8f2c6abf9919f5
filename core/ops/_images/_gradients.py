"""The gradients of a convolution: by its source (a transposed convolution), and by its weights."""

from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle._errors import InputError, IRError
from treadle.ir import (
    Composite,
    Index,
    Op,
    TensorType,
    Value,
    Var,
    expect_at_most,
    expect_equal,
    flatten,
    product,
    specialise,
    unflatten,
)
from treadle.ops._composites import MatMul
from treadle.ops._elementwise import cast, elementwise
from treadle.ops._images._convolution import Convolution, fixed_extents, grouped_patches, misfit
from treadle.ops._images._windows import Window, fitted, overlap_add
from treadle.ops._views import broadcast_to, describe_shape, reshape, transpose, view


def _covered(places: Index, window: Window) -> Index:
    """The length of an axis on which the window takes so many places."""
    return (places - 1) * window.stride + window.span - window.before - window.after


@attrs.frozen
class TransposedConvolution(Composite):
    """Each pixel of `source[n, c, *space]` adds its multiple of `weights[c, f / groups, *window]`.

    The padding of the windows is cut from the result, and a negative one adds zeros. No weight
    meets a zero that is not in the source, so an infinite one reaches only the results it should.
    With `channels_last`, the source and the result are `[n, *space, c]`.
    """

    name: ClassVar[str] = "transposed_convolution"

    source: Value
    weights: Value
    windows: tuple[Window, ...]
    groups: int = 1
    channels_last: bool = False

    def infer(self) -> tuple[TensorType, ...]:
        problem = f"cannot convolve {self.source.type} with {self.weights.type}"
        if not len(self.source.shape) == len(self.weights.shape) == len(self.windows) + 2:
            raise IRError(problem)
        (batch, given, *space), (channels, width, *sizes) = self.planes.shape, self.weights.shape
        if (
            self.groups < 1
            or given != channels
            or channels % self.groups != 0
            or not isinstance(channels * width, int)
            or sizes != [window.size for window in self.windows]
        ):
            raise IRError(problem)
        counts, features = [*map(_covered, space, self.windows)], width * self.groups
        shape = (batch, *counts, features) if self.channels_last else (batch, features, *counts)
        return (TensorType(Op.MUL._result([self.source.dtype, self.weights.dtype]), shape),)

    @property
    def planes(self) -> Value:
        """The source with its channels first."""
        last = len(self.source.shape) - 1
        order = [0, last, *range(1, last)]
        return transpose(self.source, order) if self.channels_last else self.source

    def decompose(self) -> Sequence[Value]:
        """Multiply each pixel by the whole window, and then add up the products that overlap."""
        source, weights = self.planes, self.weights
        if any(w.span > w.stride for w in self.windows):  # what is added must not be rounded first
            source, weights = (cast(value, value.dtype.accumulator) for value in (source, weights))
        space = [*map(_covered, source.shape[2:], self.windows)]
        sums = overlap_add(_products(source, weights, self.groups), self.windows, space)
        result = cast(sums, self.types[0].dtype)
        order = [0, *range(2, len(source.shape)), 1]
        return [transpose(result, order) if self.channels_last else result]


def _products(source: Value, weights: Value, groups: int) -> Value:
    """What each pixel adds under each tap, as `[n, f, *space, *window]`."""
    (batch, channels, *space), (_, width, *sizes) = source.shape, weights.shape
    rank, depth, layout = len(space), channels // groups, (groups, *sizes, width)
    shape = (batch, groups * width, *space, *sizes)
    if depth == 1:  # a plain product, which fuses into its sum
        pixels = view(source, shape, lambda at: (at[0], at[1] // width, *at[2 : 2 + rank]))
        taps = view(weights, shape, lambda at: (at[1] // width, at[1] % width, *at[2 + rank :]))
        return elementwise(Op.MUL, pixels, taps)

    def in_weights(at: Sequence[Var]) -> Sequence[Index]:
        group, *taps, feature = unflatten(at[0], layout)
        return (group * depth + at[1], feature, *taps)

    def in_products(at: Sequence[Var]) -> Sequence[Index]:
        group, feature = unflatten(at[1], (groups, width))
        return (at[0], flatten((group, *at[2 + rank :], feature), layout), *at[2 : 2 + rank])

    spread = view(weights, (product(layout), depth, *[1] * rank), in_weights)
    products = Convolution(source, spread, (Window(1),) * rank, groups).output()
    return view(products, shape, in_products)


def convolve_transposed(
    source: Value, weights: Value, windows: Sequence[Window], groups: int = 1
) -> Value:
    """A `TransposedConvolution` of `source[n, c, *space]`, which is the gradient of `convolve`."""
    source, weights = fixed_extents(source, weights, len(windows), 0, 1)
    channels, _, *sizes = weights.shape
    fits = groups > 0 and source.shape[1] == channels and channels % groups == 0
    if not fits or sizes != [window.size for window in windows]:
        raise misfit(source, weights, groups)
    space = map(_covered, source.shape[2:], windows)
    if not all(expect_at_most(0, n, "the padding leaves nothing of an input") for n in space):
        raise InputError(
            f"the padding leaves nothing of an input of {describe_shape(source.shape)}"
        )
    node = TransposedConvolution(source, weights, tuple(windows), groups)
    # Windows that just tile the result add nothing up: their products are the result, rearranged.
    is_tiled = all(window.size == window.span == window.stride for window in windows)
    return node.decompose()[0] if is_tiled else node.output()


@attrs.frozen
class WeightGradient(Composite):
    """The gradient of a `Convolution` of `source` by its weights, `[f, c / groups, *window]`.

    `gradient[n, f, *places]` is that of its result. It may leave out the last places of an axis.
    """

    name: ClassVar[str] = "weight_gradient"

    source: Value
    gradient: Value
    windows: tuple[Window, ...]
    groups: int = 1

    def infer(self) -> tuple[TensorType, ...]:
        problem = f"{self.gradient.type} is not the gradient of a convolution of {self.source.type}"
        if not len(self.source.shape) == len(self.gradient.shape) == len(self.windows) + 2:
            raise IRError(problem)
        (batch, channels, *_), (images, features, *_) = self.source.shape, self.gradient.shape
        if (
            self.groups < 1
            or batch != images
            or not isinstance(channels * features, int)
            or (channels % self.groups, features % self.groups) != (0, 0)
        ):
            raise IRError(problem)
        shape = (features, channels // self.groups, *(window.size for window in self.windows))
        return (TensorType(Op.MUL._result([self.source.dtype, self.gradient.dtype]), shape),)

    def decompose(self) -> Sequence[Value]:
        """A product of the gradient with the patches."""
        features, depth, *sizes = self.types[0].shape
        groups, width = self.groups, features // self.groups
        places = (self.gradient.shape[0], *self.gradient.shape[2:])
        pixels = transpose(self.source, [0, *range(2, len(self.source.shape)), 1])
        patches = grouped_patches(pixels, self.windows, groups)
        patches = view(patches, (groups, *places, patches.shape[-1]), lambda at: at)

        def in_gradient(at: Sequence[Var]) -> Sequence[Index]:
            return (at[2], at[0] * width + at[1], *at[3:])

        def in_sums(at: Sequence[Var]) -> Sequence[Index]:
            return at[0] // width, at[0] % width, flatten((*at[2:], at[1]), (*sizes, depth))

        by_group = view(self.gradient, (groups, width, *places), in_gradient)
        left = reshape(by_group, (groups, width, product(places)))
        right = reshape(patches, (groups, product(places), patches.shape[-1]))
        return [view(MatMul(left, right).output(), self.types[0].shape, in_sums)]


def weight_gradient(
    source: Value, gradient: Value, windows: Sequence[Window], groups: int = 1
) -> Value:
    """A `WeightGradient`, given the source of `convolve` and the gradient of its result."""
    problem = "a gradient does not have the shape of a convolution's result"
    fits = len(source.shape) == len(gradient.shape) == len(windows) + 2
    if fits and expect_equal(source.shape[0], gradient.shape[0], problem):
        windows = fitted(source.shape, windows, 2)
        sides = zip(gradient.shape[2:], map(Window.count, windows, source.shape[2:]), strict=True)
        if all(expect_at_most(given, most, problem) for given, most in sides):
            source, gradient = (
                broadcast_to(x, (source.shape[0], specialise(x.shape[1]), *x.shape[2:]))
                for x in (source, gradient)
            )
            if groups > 0 and source.shape[1] % groups == gradient.shape[1] % groups == 0:
                return WeightGradient(source, gradient, windows, groups).output()
    shapes = " and ".join(describe_shape(x.shape) for x in (gradient, source))
    raise InputError(f"{problem}: they are {shapes}, in {groups} groups")
