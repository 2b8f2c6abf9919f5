"""Test a pass, a scheduler, an op or a backend against the reference."""

import typing as _typing

from treadle import _exports
from treadle.testing._assertions import assert_keeps_contracts as assert_keeps_contracts
from treadle.testing._assertions import assert_preserves_values as assert_preserves_values
from treadle.testing._control_flow import random_control_flow as random_control_flow
from treadle.testing._graphs import random_graph as random_graph
from treadle.testing._kernels import random_kernel as random_kernel
from treadle.testing._sample import Sample as Sample
from treadle.testing._text import run_passes as run_passes
from treadle.testing._verify import MiscompileError as MiscompileError
from treadle.testing._verify import verify as verify

if not _typing.TYPE_CHECKING:
    __all__ = _exports.public_names(globals())
