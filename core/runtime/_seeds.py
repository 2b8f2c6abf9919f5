"""Give each call of a model that draws random numbers a state of its own."""

import itertools
import secrets
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from treadle._errors import InputError
from treadle.ir import Array
from treadle.runtime._compiling._compiler import Runnable
from treadle.runtime._memory._arrays import Argument


class RandomStates:
    """A state is two uint64: the model's seed, and the number of a call."""

    def __init__(self, seed: int | None) -> None:
        is_integer = isinstance(seed, int | np.integer) and not isinstance(seed, bool)
        if seed is not None and not (is_integer and 0 <= seed < 2**64):
            raise InputError(f"seed must be None or an integer from 0 to 2**64 - 1, not {seed!r}")
        self._given = seed
        self._seed = secrets.randbits(64) if seed is None else int(seed)
        self._calls = itertools.count()  # threads may take from it at once

    def __reduce__(self) -> Any:
        """The receiver starts afresh, as if it had loaded the model with the same option."""
        return RandomStates, (self._given,)

    def of_call(self, number: int) -> Array:
        return np.array([self._seed, number], np.uint64)

    def supplying(self, runnable: Runnable) -> Runnable:
        """The program without its last argument, which becomes the next state in each call."""

        def run(
            arguments: Sequence[Argument], sizes: tuple[int, ...], kept: Container[int] = ()
        ) -> list[Any]:
            return runnable([*arguments, self.of_call(next(self._calls))], sizes, kept)

        return run
