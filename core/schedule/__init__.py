"""Fusion groups, and the steps that turn them into kernels."""

from treadle.schedule._elements import Element, Elements, Provider
from treadle.schedule._group import Domain, Group
from treadle.schedule._schedule import Schedule
from treadle.schedule._steps import (
    Bind,
    ComputeAt,
    Merge,
    Propagate,
    Reorder,
    RFactor,
    Split,
    StageValue,
    Step,
    Unroll,
    Vectorize,
)

__all__ = [
    "Bind",
    "ComputeAt",
    "Domain",
    "Element",
    "Elements",
    "Group",
    "Merge",
    "Propagate",
    "Provider",
    "RFactor",
    "Reorder",
    "Schedule",
    "Split",
    "StageValue",
    "Step",
    "Unroll",
    "Vectorize",
]
