"""Test a pass, a scheduler, an op or a backend against the reference."""

from treadle.testing._assertions import assert_keeps_contracts, assert_preserves_values
from treadle.testing._graphs import random_graph
from treadle.testing._kernels import random_kernel
from treadle.testing._sample import Sample
from treadle.testing._text import run_passes
from treadle.testing._verify import MiscompileError, verify

__all__ = [
    "MiscompileError",
    "Sample",
    "assert_keeps_contracts",
    "assert_preserves_values",
    "random_graph",
    "random_kernel",
    "run_passes",
    "verify",
]
