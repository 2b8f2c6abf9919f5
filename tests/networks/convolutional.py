"""ResNet, MobileNet and U-Net, as the TorchScript exporter writes them."""

import numpy as np
from targets import normal

from networks.layers import Layers


def resnet():
    """Bottlenecks with an identity, a projected and a strided shortcut. No norm is folded."""
    b, image = Layers(17), normal(2, 3, 30, 38)

    def unit(x, inner, outer, size, stride=1):
        return b.batch_norm(b.conv(x, inner, outer, size, stride=stride, bias=False), outer)

    x = b.Relu(unit(b.input("image", image.shape), 3, channels := 10, 7, stride=2))
    x = b.MaxPool(x, ceil_mode=0, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for width, stride in [(10, 1), (10, 1), (18, 2)]:
        y = b.Relu(unit(x, channels, width, 1))
        y = unit(b.Relu(unit(y, width, width, 3, stride)), width, 4 * width, 1)
        shortcut = x if channels == 4 * width else unit(x, channels, 4 * width, 1, stride)
        x, channels = b.Relu(b.Add(y, shortcut)), 4 * width
    pooled = b.Flatten(b.GlobalAveragePool(x), axis=1)
    return b.finish(b.classify(pooled, channels)), {"image": image}


def mobilenet():
    """An inverted residual of version 2, and one of version 3 with squeeze and excite."""
    b, image = Layers(17), normal(2, 3, 21, 26) * 8  # large enough to reach both ends of each clip

    def relu6(x):
        return b.Clip(x, 0.0, 6.0)

    x = b.HardSwish(b.conv(b.input("image", image.shape), 3, 8, 3, stride=2))
    y = relu6(b.conv(relu6(b.conv(x, 8, 24, 1)), 24, 24, 3, group=24))
    x = b.Add(x, b.conv(y, 24, 8, 1))
    y = b.HardSwish(b.conv(b.HardSwish(b.conv(x, 8, 36, 1)), 36, 36, 5, stride=2, group=36))
    squeezed = b.Relu(b.conv(b.GlobalAveragePool(y), 36, 9, 1))
    y = b.Mul(b.HardSigmoid(b.conv(squeezed, 9, 36, 1), alpha=1 / 6), y)
    pooled = b.Flatten(b.GlobalAveragePool(b.conv(y, 36, 20, 1)), axis=1)
    return b.finish(b.classify(pooled, 20)), {"image": image}


def unet():
    """Three levels down. The ways up are a bilinear resize, a nearest one and a transposed conv."""
    b, image = Layers(17), normal(2, 3, 16, 24)

    def instance_block(x, inner, outer, stride=1):
        x = b.conv(x, inner, outer, 3, stride=stride)
        x = b.InstanceNormalization(x, b.gain(outer), b.weight(outer), epsilon=1e-5)
        return b.LeakyRelu(x, alpha=0.01)

    def group_block(x, inner, outer, groups=2):
        x = b.conv(x, inner, outer, 3)
        ones = np.ones(groups, np.float32)
        y = b.InstanceNormalization(b.reshape(x, 0, groups, -1), ones, 0 * ones, epsilon=1e-5)
        y = b.Mul(b.Reshape(y, b.Shape(x)), b.gain(outer, 1, 1))
        return b.silu(b.Add(y, b.weight(outer, 1, 1)))

    def doubled(x, mode, coordinates):
        attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
        return b.Resize(x, "", np.float32([1, 1, 2, 2]), mode=mode, **attributes)

    top = instance_block(b.input("image", image.shape), 3, 6)
    middle = group_block(b.MaxPool(top, kernel_shape=[2, 2], strides=[2, 2]), 6, 12)
    low = instance_block(middle, 12, 20, stride=2)
    bottom = b.conv(b.AveragePool(low, kernel_shape=[2, 2], strides=[2, 2]), 20, 20, 1)
    x = doubled(b.Add(low, doubled(bottom, "linear", "half_pixel")), "nearest", "asymmetric")
    x = group_block(b.Concat(x, middle, axis=1), 32, 12)
    weights = b.weight(12, 6, 2, 2, scale=12**-0.5)
    x = b.ConvTranspose(x, weights, b.weight(6), kernel_shape=[2, 2], strides=[2, 2])
    x = b.Relu(b.conv(b.Concat(top, x, axis=1), 12, 6, 3))
    return b.finish(b.conv(x, 6, 2, 1)), {"image": image}
