"""Layers with random weights, scaled so that activations keep their size."""

import math

import numpy as np
from encoder import Builder
from onnx import helper


class Layers(Builder):
    def __init__(self, opset):
        super().__init__(opset)
        self.random = np.random.default_rng(0)

    def weight(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(np.float32)

    def gain(self, *shape):
        return self.random.uniform(0.5, 1.5, shape).astype(np.float32)

    def finish(self, output):
        model = self.model(self.Identity(output, output="y"))
        model.ir_version = helper.find_min_ir_version_for(model.opset_import)
        return model

    def reshape(self, x, *shape):
        return self.Reshape(x, np.array(shape))

    def split(self, x, parts, axis):
        first = self.Split(x, axis=axis, num_outputs=parts)
        self.nodes[-1].output.extend(f"{first}_{k}" for k in range(1, parts))
        return list(self.nodes[-1].output)

    def linear(self, x, inner, outer, bias=True):
        y = self.MatMul(x, self.weight(inner, outer, scale=inner**-0.5))
        return self.Add(y, self.weight(outer, scale=0.2)) if bias else y

    def classify(self, x, inner, classes=10):
        weights = self.weight(classes, inner, scale=inner**-0.5)
        return self.Gemm(x, weights, self.weight(classes, scale=0.2), transB=1)

    def conv(self, x, inner, outer, size, *, stride=1, pad=None, group=1, rank=2, bias=True):
        shape = (outer, inner // group, *[size] * rank)
        return self.Conv(
            x,
            self.weight(*shape, scale=math.prod(shape[1:]) ** -0.5),
            *[self.weight(outer, scale=0.2)] * bias,
            dilations=[1] * rank,
            group=group,
            kernel_shape=[size] * rank,
            pads=[size // 2 if pad is None else pad] * 2 * rank,
            strides=[stride] * rank,
        )

    def batch_norm(self, x, channels):
        scale, variance = self.gain(2, channels)
        shift, mean = self.weight(2, channels, scale=0.2)
        return self.BatchNormalization(x, scale, shift, mean, variance, epsilon=1e-5, momentum=0.9)

    def layer_norm(self, x, width, epsilon=1e-5):
        gain, shift = self.gain(width), self.weight(width, scale=0.2)
        return self.LayerNormalization(x, gain, shift, axis=-1, epsilon=epsilon, stash_type=1)

    def silu(self, x):
        return self.Mul(x, self.Sigmoid(x))
