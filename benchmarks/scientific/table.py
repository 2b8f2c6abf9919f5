"""The table of programs, and of the inputs that each one takes."""

import dataclasses
import inspect
from collections.abc import Callable

import numpy as np

# NumPy takes a few milliseconds at the small size, and 30 to 300 ms at the large one.
SIZES = "small", "large"
# What a program mostly consists of.
ARRAYS, SLICES, SCALARS = "arrays", "slices", "scalars"
STYLE_TITLES = {ARRAYS: "Whole arrays", SLICES: "Loops over slices", SCALARS: "Loops over elements"}


@dataclasses.dataclass(frozen=True)
class Program:
    function: Callable
    style: str
    make: Callable[..., tuple]
    sizes: dict[str, tuple]
    writes: tuple[str, ...]
    """The names of the arguments that it changes."""

    def arguments(self, size: str) -> tuple:
        """New arrays, with the same contents at each call."""
        return self.make(np.random.default_rng(0), *self.sizes[size])


PROGRAMS: dict[str, Program] = {}


def program_feeds(name: str, size: str) -> dict:
    """A program's arguments, by their names."""
    program = PROGRAMS[name]
    return inspect.signature(program.function).bind(*program.arguments(size)).arguments


def inputs(
    function: Callable, style: str, *, small: tuple, large: tuple, writes: str = ""
) -> Callable:
    """Decorates the maker of a program's arguments, which takes a random generator and a size."""

    def register(make: Callable) -> Callable:
        sizes = {"small": small, "large": large}
        PROGRAMS[function.__name__] = Program(function, style, make, sizes, (*writes.split(),))
        return make

    return register
