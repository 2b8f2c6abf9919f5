"""Build ONNX models, among them a BERT encoder spelled out as old exporters write one.

As a program it saves an encoder of MiniLM's size, with random weights, at the given path.
"""

import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """`builder.Add(a, b)` adds a node and gives its output's name. Arrays become initializers."""

    def __init__(self, opset=11):
        self.opset, self.nodes, self.inputs, self.initializers = opset, [], [], []

    def input(self, name, shape, dtype=np.float32):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def __getattr__(self, op):
        def add(*operands, output=None, **attributes):
            output = output or f"v{len(self.nodes)}"
            names = [self.name(operand) for operand in operands]
            self.nodes.append(
                helper.make_node(op, names, [output], f"n{len(self.nodes)}", **attributes)
            )
            return output

        return add

    def model(self, *outputs):
        infos = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs
        ]
        graph = helper.make_graph(self.nodes, "test", self.inputs, infos, self.initializers)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8
        )


def encoder(layers=2, width=48, heads=3, vocabulary=100, positions=80):
    b, random = Builder(), np.random.default_rng(0)
    ids, mask, kinds = (
        b.input(name, ["batch", "length"], np.int64)
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )

    def weight(*shape):
        return (random.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)

    def extent(x, axis):
        return b.Unsqueeze(b.Gather(b.Shape(x), np.int64(axis)), axes=[0])

    def regroup(x, *tail):
        return b.Reshape(x, b.Concat(extent(x, 0), extent(x, 1), np.array(tail), axis=0))

    def dense(x, inner, outer):
        return b.Add(weight(outer), b.MatMul(x, weight(inner, outer)))

    def norm(x):
        d = b.Sub(x, b.ReduceMean(x, axes=[-1]))
        deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(d, 2.0), axes=[-1]), 1e-12))
        return b.Add(b.Mul(b.Div(d, deviation), 1 + weight(width)), weight(width))

    places = b.Slice(np.arange(positions)[None], np.array([0]), extent(ids, 1), np.array([1]))
    x = b.Add(b.Gather(weight(vocabulary, width), ids), b.Gather(weight(2, width), kinds))
    x = norm(b.Add(x, b.Gather(weight(positions, width), places)))
    bias = b.Mul(b.Sub(1.0, b.Cast(b.Unsqueeze(mask, axes=[1, 2]), to=1)), -3.4e38)
    for _ in range(layers):
        q, k, v = (
            b.Transpose(regroup(dense(x, width, width), heads, width // heads), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = b.Softmax(b.Add(b.Div(b.MatMul(q, k), (width / heads) ** 0.5), bias), axis=3)
        mixed = regroup(b.Transpose(b.MatMul(scores, v), perm=[0, 2, 1, 3]), width)
        x = norm(b.Add(dense(mixed, width, width), x))
        h = dense(x, width, 4 * width)
        h = b.Mul(b.Mul(h, b.Add(b.Erf(b.Div(h, 2**0.5)), 1.0)), 0.5)
        x = norm(b.Add(dense(h, 4 * width, width), x))
    return b.model(b.Identity(x, output="states"))


def feeds(batch, length, vocabulary=100):
    random = np.random.default_rng(batch + length)
    mask = np.arange(length) < random.integers(length // 2 + 1, max(length, 1) + 1, (batch, 1))
    return {
        "input_ids": random.integers(vocabulary, size=(batch, length)),
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": random.integers(2, size=(batch, length)),
    }


if __name__ == "__main__":
    onnx.save(encoder(6, 384, 12, 30522, 512), sys.argv[1])
