"""A piece of work in each form that an engine takes, and the names of the engines.

Workers import this before they time an engine's import, so it must import none of their libraries.
"""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))  # for `everyday`

ORT, TORCH, INDUCTOR, TORCH_TREADLE = "onnxruntime", "torch", "inductor", "torch-treadle"
NUMPY, LIMIT = "numpy", "limit"
PEERS = ORT, TORCH, INDUCTOR
ON_TORCH = TORCH, INDUCTOR, TORCH_TREADLE
GENERAL = "/dynamic"  # after a backend's name: its one program for all shapes
FAST = "/fast"  # after a backend's name: with the `fast` pipeline

Arrays = dict[str, np.ndarray]


def is_backend(engine: str) -> bool:
    """Any other name is taken for one of Treadle's backends."""
    return engine not in (*PEERS, TORCH_TREADLE, NUMPY, LIMIT)


@dataclasses.dataclass(frozen=True)
class Case:
    feeds: dict
    oracle: str = ORT
    """The engine whose outputs the others must match."""
    tolerance: float = 1e-4
    """On each output's relative L2 distance."""
    peer_tolerance: float | None = None
    """For the peers alone, where one is known to be less exact."""
    onnx: Path | None = None
    function: Callable | None = None
    """NumPy code. Treadle takes this in place of `onnx`."""
    module: tuple | None = None
    """A function's name in torch_modules.py, and the arguments from which it makes a module."""
    frozen: bool = False
    """Whether Inductor may take the module's weights for constants."""
    tokens: int = 0
    """For a decoder, how many tokens one call generates."""
    first_feeds: Arrays | None = None
    """What a program for all shapes is compiled on."""

    def suits(self, engine: str) -> bool:
        if engine in ON_TORCH:
            return self.module is not None
        return engine != ORT or self.onnx is not None


def scale_and_shift(x):
    return x * 2 + 1
