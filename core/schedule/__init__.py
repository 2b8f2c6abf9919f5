"""Fusion groups, and the steps that turn them into kernels."""

import typing as _typing

from treadle import _exports
from treadle.schedule._elements import Element as Element
from treadle.schedule._elements import Elements as Elements
from treadle.schedule._elements import Provider as Provider
from treadle.schedule._group import Domain as Domain
from treadle.schedule._group import Group as Group
from treadle.schedule._intrinsic import Intrinsic as Intrinsic
from treadle.schedule._intrinsic import fragment_types as fragment_types
from treadle.schedule._loops import covering_sizes as covering_sizes
from treadle.schedule._loops import vector_loop as vector_loop
from treadle.schedule._propagate import Propagate as Propagate
from treadle.schedule._schedule import Schedule as Schedule
from treadle.schedule._steps import Bind as Bind
from treadle.schedule._steps import ComputeAt as ComputeAt
from treadle.schedule._steps import Inline as Inline
from treadle.schedule._steps import Merge as Merge
from treadle.schedule._steps import Reorder as Reorder
from treadle.schedule._steps import RFactor as RFactor
from treadle.schedule._steps import Split as Split
from treadle.schedule._steps import StageValue as StageValue
from treadle.schedule._steps import Step as Step
from treadle.schedule._steps import Tensorize as Tensorize
from treadle.schedule._steps import Unroll as Unroll
from treadle.schedule._steps import Vectorize as Vectorize
from treadle.schedule._storage import load_steps as load_steps
from treadle.schedule._whole import as_one_group as as_one_group

if not _typing.TYPE_CHECKING:
    __all__ = _exports.public_names(globals())
