"""Single kernels and a long chain of ops, as ONNX files. torch_modules.py has the same kernels."""

from pathlib import Path

import numpy as np
import onnx
from cases import TORCH, Case
from onnx import helper, numpy_helper


class Builder:
    """`builder.Add(a, b)` adds a node and gives its output's name. Other operands are weights."""

    def __init__(self) -> None:
        self.nodes, self.feeds, self.weights, self._constants = [], {}, [], []
        self.random = np.random.default_rng(0)

    def input(self, *shape: int, mean: float = 0) -> str:
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.random.standard_normal(shape, np.float32) + np.float32(mean)
        return name

    def weight(self, *shape: int, mean: float = 0) -> np.ndarray:
        self.weights.append(self.random.normal(mean, shape[-1] ** -0.5, shape).astype(np.float32))
        return self.weights[-1]

    def _name(self, operand) -> str:
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self._constants.append(numpy_helper.from_array(array, f"w{len(self._constants)}"))
        return self._constants[-1].name

    def __getattr__(self, op: str):
        def add(*operands, **attributes) -> str:
            names, output = [*map(self._name, operands)], f"v{len(self.nodes)}"
            self.nodes.append(helper.make_node(op, names, [output], **attributes))
            return output

        return add

    def save(self, outputs: list[str], path: Path) -> Path:
        def info(name, shape=None):
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        inputs = [info(name, array.shape) for name, array in self.feeds.items()]
        graph = helper.make_graph(self.nodes, "g", inputs, [*map(info, outputs)], self._constants)
        opsets = [helper.make_opsetid("", 23)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
        return path


def bias_gelu(b, rows, width):
    return [b.Gelu(b.Add(b.input(rows, width), b.weight(width)))]


def softmax(b, rows, width):
    return [b.Softmax(b.input(rows, width))]


def add_norm(b, rows, width):
    total = b.Add(b.input(rows, width), b.input(rows, width))
    return [b.LayerNormalization(total, b.weight(width, mean=1), b.weight(width))]


def moments(b, *shape):
    x = b.input(*shape, mean=1)  # a mean near zero would have no relative error to speak of
    mean = b.ReduceMean(x, [0])
    centred = b.Sub(x, mean)
    return [b.ReduceMean(b.Mul(centred, centred), [0]), mean]


def linear_relu(b, rows, depth, width):
    x = b.input(rows, depth)
    return [b.Relu(b.Gemm(x, b.weight(width, depth), b.weight(width), transB=1))]


def attention(b, heads, length, depth):
    return [b.Attention(*(b.input(1, heads, length, depth) for _ in "qkv"))]


def scale_shift(b, length):
    return [b.Add(b.Mul(b.input(length), 2.0), 1.0)]


def kernel_case(folder: Path, kernel, *sizes: int, function=None) -> Case:
    b = Builder()
    path = b.save(kernel(b, *sizes), folder / "kernel.onnx")
    module = "kernel", kernel.__name__, b.weights
    forms = {"onnx": path, "function": function, "module": module}
    drift = 1e-2 if kernel is moments else None  # ONNX Runtime's sum of 2^24 values is 1e-3 off
    return Case(b.feeds, TORCH, peer_tolerance=drift, frozen=True, **forms)


def chain_case(folder: Path, ops: int) -> Case:
    """Residual blocks of six kinds, drawn at random, until there are that many ONNX nodes."""
    b, rows, width = Builder(), 16, 32

    def dense(x, depth=width, out=width):
        return b.Add(b.MatMul(x, b.weight(depth, out)), b.weight(out))

    def norm(x):
        centred = b.Sub(x, b.ReduceMean(x, [-1]))
        deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), [-1]), 1e-5))
        return b.Mul(b.Div(centred, deviation), b.weight(width, mean=1))

    def activate(x):
        return getattr(b, b.random.choice(["Relu", "Tanh", "Sigmoid", "Gelu", "Softplus"]))(x)

    def perceptron(x):
        hidden = width * int(b.random.integers(1, 5))
        return dense(activate(dense(x, width, hidden)), hidden)

    def gate(x):
        return dense(b.Mul(activate(dense(x)), dense(x)))

    def attend(x):
        q, k, v = (
            b.Transpose(b.Reshape(dense(x), [rows, 4, -1]), perm=order)
            for order in ([1, 0, 2], [1, 2, 0], [1, 0, 2])
        )
        mixed = b.MatMul(b.Softmax(b.Mul(b.MatMul(q, k), 0.35)), v)
        return dense(b.Reshape(b.Transpose(mixed, perm=[1, 0, 2]), [rows, width]))

    def convolve(x):
        size = int(b.random.choice([3, 5]))
        weights = b.weight(width, width * size).reshape(width, width, size)
        out = b.Conv(b.Unsqueeze(b.Transpose(x), [0]), weights, pads=[size // 2] * 2)
        return b.Transpose(b.Squeeze(activate(out), [0]))

    def rotate(x):
        low, high = (b.Slice(x, [start], [start + width // 2], [1]) for start in (0, width // 2))
        return dense(b.Mul(b.Concat(b.Neg(high), low, axis=1), b.weight(rows, width)))

    def pool(x):
        picked = b.Gather(x, b.random.permutation(rows)[:4])
        return activate(dense(b.ReduceMax(picked, [0])))

    blocks, x = [perceptron, gate, attend, convolve, rotate, pool], b.input(rows, width)
    while len(b.nodes) < ops:
        # Small steps keep rounding errors from growing along the chain.
        x = b.Add(x, b.Mul(blocks[b.random.integers(len(blocks))](norm(x)), 0.05))
    return Case(b.feeds, onnx=b.save([x], folder / "chain.onnx"))
