"""What a device is given to write a program out for use without Python, and what it gives back."""

from collections.abc import Mapping, Sequence

import attrs

from treadle.ir import Index, Plan, TensorType


@attrs.frozen
class Export:
    """A program with all that it needs. Of its strings, only `name` is safe in source as it is."""

    name: str
    """A lower-case identifier, for the start of every file's and every symbol's name."""
    plan: Plan
    source: str
    """One module that holds all the kernels."""
    kernels: Sequence[tuple[str, bool]]
    """The name of each, and whether it takes the error word."""
    sizes: Sequence[str]
    """A label for each of the plan's sizes."""
    inputs: Sequence[tuple[str, int, TensorType]]
    """The label, slot and type of each array that a call gives."""
    outputs: Sequence[tuple[str, int, TensorType]]
    weights: Mapping[int, memoryview]
    """The bytes of each other slot that launches read and none writes."""
    requirements: Sequence[tuple[Index, str]]
    """Indices that must be zero or more for the plan to be right, each with a message."""


@attrs.frozen
class Exported:
    """The pieces of each file, by its name, and a command that builds a program with them."""

    files: Mapping[str, Sequence[memoryview]]
    build: str
