"""Read what the ops of `ai.onnx.ml` have in common: tables, class labels and rows of features."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import Array, Value

if TYPE_CHECKING:
    from treadle.plugins.onnx.converters import OnnxNode

Converters: TypeAlias = "dict[str, Callable[[OnnxNode], Any]]"


def table(node: OnnxNode, name: str, dtype: npt.DTypeLike = np.float32) -> Array:
    """A list of numbers, which is empty if the node lacks it."""
    return np.asarray(node.attribute(name, []), dtype).reshape(-1)


def reals(node: OnnxNode, name: str) -> Array:
    """A list of floats, or the tensor that stands for it where float32 is not enough."""
    listed, tensor = table(node, name), node.attribute(f"{name}_as_tensor", None)
    return listed if tensor is None else np.asarray(tensor).reshape(-1)


def choice(node: OnnxNode, name: str, names: Sequence[str], default: str) -> str:
    """One of a few names, which newer ops give by its position."""
    given = node.attribute(name, default)
    if given not in names and given not in range(len(names)):
        raise ModelError(f"{name} cannot be {given!r}; the choices are {', '.join(names)}")
    return given if isinstance(given, str) else names[int(given)]


def refuse_strings(node: OnnxNode, *names: str) -> None:
    for name in names:
        if node.attribute(name, None):
            raise UnsupportedError(
                f"it has {name}, and strings are not supported. Encode labels and categories as"
                " integers before you fit the model, and export it again."
            )


def class_labels(node: OnnxNode, name: str) -> Array:
    refuse_strings(node, "classlabels_strings")
    return table(node, name, np.int64)


def feature_rows(node: OnnxNode) -> Value:
    """The first input as a matrix, with a row for each sample."""
    source = node[0]
    if len(source.shape) not in (1, 2):
        raise InputError(f"its input must have rank 1 or 2, not {len(source.shape)}")
    return source if len(source.shape) == 2 else ops.expand_dims(source, [0])
