"""Fusion groups, and the steps that turn them into kernels."""

from treadle.schedule._elements import Element, Elements, Provider
from treadle.schedule._group import Domain, Group
from treadle.schedule._intrinsic import Intrinsic, fragment_types
from treadle.schedule._loops import covering_sizes, vector_loop
from treadle.schedule._propagate import Propagate
from treadle.schedule._schedule import Schedule
from treadle.schedule._steps import (
    Bind,
    ComputeAt,
    Inline,
    Merge,
    Reorder,
    RFactor,
    Split,
    StageValue,
    Step,
    Tensorize,
    Unroll,
    Vectorize,
)
from treadle.schedule._storage import load_steps
from treadle.schedule._whole import as_one_group

__all__ = [
    "Bind",
    "ComputeAt",
    "Domain",
    "Element",
    "Elements",
    "Group",
    "Inline",
    "Intrinsic",
    "Merge",
    "Propagate",
    "Provider",
    "RFactor",
    "Reorder",
    "Schedule",
    "Split",
    "StageValue",
    "Step",
    "Tensorize",
    "Unroll",
    "Vectorize",
    "as_one_group",
    "covering_sizes",
    "fragment_types",
    "load_steps",
    "vector_loop",
]
