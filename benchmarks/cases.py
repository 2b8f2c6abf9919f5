"""A piece of work in each form that an engine takes, and the names of the engines.

Workers import this before they time an engine's import, so it must import none of their libraries.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
from peers import ONLY_SERIAL

ORT, TORCH, INDUCTOR, TORCH_TREADLE = "onnxruntime", "torch", "inductor", "torch-treadle"
NUMPY, LIMIT = "numpy", "limit"
NUMBA, NUMBA_PARALLEL, JAX = "numba", "numba-parallel", "jax"
PEERS = ORT, TORCH, INDUCTOR
PROGRAM_PEERS = NUMBA, NUMBA_PARALLEL, JAX
ON_TORCH = TORCH, INDUCTOR, TORCH_TREADLE
GENERAL = "/dynamic"  # after a backend's name: its one program for all shapes
FAST = "/fast"  # after a backend's name: with the `fast` pipeline

Arrays = dict[str, np.ndarray]


def is_backend(engine: str) -> bool:
    """Any other name is taken for one of Treadle's backends."""
    return engine not in (*PEERS, *PROGRAM_PEERS, TORCH_TREADLE, NUMPY, LIMIT)


def peers_of(program: str) -> tuple[str, ...]:
    return (NUMBA, JAX) if program in ONLY_SERIAL else PROGRAM_PEERS


@dataclasses.dataclass(frozen=True)
class Case:
    feeds: dict
    oracle: str = ORT
    """The engine whose outputs the others must match."""
    tolerance: float | None = 1e-4
    """On each output's relative L2 distance. With none, `scientific.agreement` judges."""
    peer_tolerance: float | None = None
    """For the peers alone, where one is known to be less exact."""
    onnx: Path | None = None
    function: Callable | None = None
    """NumPy code. Treadle takes this in place of `onnx`."""
    writes: tuple[str, ...] = ()
    """The feeds that `function` changes. They count among its outputs."""
    make_feeds: Callable[[], dict] | None = None
    """In place of `feeds`, for arrays whose strides would be lost on the way to a worker."""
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
        if engine in PROGRAM_PEERS:
            return engine in peers_of(self.function.__name__)
        return engine != ORT or self.onnx is not None


def scale_and_shift(x):
    return x * 2 + 1
