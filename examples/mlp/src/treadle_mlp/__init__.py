"""An importer for multilayer perceptrons, and the command `treadle describe-mlp`.

A `.mlp.npz` file is what `np.savez` writes for the arrays `w0`, `b0`, `w1`, `b1` and so on. Layer
`k` computes `x @ wk + bk`, and a ReLU comes between each two layers.
"""

import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from treadle import ModelError, ops
from treadle.ir import Array, Op, Value
from treadle.pipeline import ImportedModel, Importer, ModelInputs, TensorInfo, hook, weight_input

TREADLE_API = 1


def read_layers(path: Path) -> list[tuple[Array, Array]]:
    """The matrix and the bias of each layer."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ModelError(f"{path} is not an archive of arrays: {error}") from None
    count = len(arrays) // 2
    if not count or set(arrays) != {f"{part}{k}" for part in "wb" for k in range(count)}:
        raise ModelError(f"{path} must hold w0, b0, w1, b1 and so on, not {sorted(arrays)}")
    layers = [(arrays[f"w{k}"], arrays[f"b{k}"]) for k in range(count)]
    for k, (matrix, bias) in enumerate(layers):
        if matrix.dtype != np.float32 or bias.dtype != np.float32:
            raise ModelError(f"{path}: w{k} and b{k} must be float32")
        if matrix.ndim != 2 or bias.shape != matrix.shape[1:]:
            raise ModelError(f"{path}: w{k} has shape {matrix.shape}, and b{k} {bias.shape}")
        if k > 0 and len(matrix) != len(layers[k - 1][1]):
            raise ModelError(f"{path}: w{k} needs a row for each column of w{k - 1}")
    return layers


class Perceptron(ImportedModel):
    def __init__(self, layers: list[tuple[Array, Array]]) -> None:
        self.depth = len(layers)
        self.inputs = (TensorInfo("x", np.float32, ("batch", len(layers[0][0]))),)
        self.outputs = (TensorInfo("y", np.float32, ("batch", len(layers[-1][1]))),)
        self.weights = {}
        for k, (matrix, bias) in enumerate(layers):
            self.weights |= {f"w{k}": matrix, f"b{k}": bias}

    def build(self, inputs: ModelInputs) -> tuple[dict[str, Value], dict[str, Value]]:
        fixed = {name: weight_input(name, array) for name, array in self.weights.items()}
        value = inputs["x"]
        for k in range(self.depth):
            if k > 0:
                value = ops.elementwise(Op.MAX, value, 0)
            value = ops.elementwise(Op.ADD, ops.matmul(value, fixed[f"w{k}"]), fixed[f"b{k}"])
        return {"y": value}, fixed


class PerceptronImporter(Importer):
    """Reads multilayer perceptrons from `.mlp.npz` files."""

    name = "mlp"

    def accepts(self, source: object) -> bool:
        return isinstance(source, Path) and source.name.endswith(".mlp.npz")

    def read(self, source: Path, converters: Mapping[str, Callable[..., Any]]) -> ImportedModel:
        return Perceptron(read_layers(source))


@hook
def treadle_importers() -> list[Importer]:
    return [PerceptronImporter()]


@hook
def treadle_commands() -> list[Any]:
    import click  # here, so that a program which only compiles does not wait for it

    @click.command("describe-mlp")
    @click.argument("file", type=click.Path(path_type=Path))
    def describe(file: Path) -> None:
        """List the layers of a .mlp.npz file."""
        for k, (matrix, bias) in enumerate(read_layers(file)):
            rows, columns = matrix.shape
            click.echo(f"layer {k}: {rows} -> {columns}, {matrix.size + bias.size} parameters")

    return [describe]
