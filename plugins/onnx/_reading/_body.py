"""The graphs and functions of an ONNX model, as plain data."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from treadle import UnsupportedError
from treadle.ir import Array

_CONSTANT_TYPES = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@attrs.frozen
class Reference:
    """An attribute that takes its value from the call of the function that it is in."""

    name: str


@attrs.frozen
class Step:
    """One node. `op` starts with its domain, unless that is ONNX's own."""

    op: str
    overload: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int


@attrs.frozen(eq=False)
class Body:
    """A graph or a function. Only a function has `defaults`, for its attributes."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    arrays: Mapping[str, Array]
    steps: tuple[Step, ...]
    defaults: Mapping[str, Any] = attrs.Factory(dict)
    ranks: tuple[int, ...] = ()
    """What a graph declares for each input, or 0 where it declares no shape."""

    def walk(self) -> Iterator[Step]:
        """The steps, with those in the bodies of If, Loop and Scan."""
        for step in self.steps:
            yield step
            for attribute in step.attributes.values():
                if isinstance(attribute, Body):
                    yield from attribute.walk()


def constant_array(name: str, attributes: Mapping[str, Any]) -> Array:
    """What the Constant node with these attributes holds."""
    ((kind, content),) = attributes.items()
    if kind not in _CONSTANT_TYPES:
        raise UnsupportedError(f"Constant node {name!r} has a {kind}, which is not supported")
    return np.asarray(content, _CONSTANT_TYPES[kind])
