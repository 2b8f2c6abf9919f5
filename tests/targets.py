"""What most tests share with the conformance suite."""

import numpy as np

from treadle.plugins.numpy._tracer._base import Tracer
from treadle.testing.conformance._target import (
    Target,
    gelu,
    layer_norm,
    listed,
    normal,
    softmax,
    widen,
)

__all__ = ["Target", "gelu", "layer_norm", "listed", "normal", "relative_error", "softmax", "widen"]

# In traced code, `isinstance` and `type` answer as they would for NumPy's arrays.
is_traced = Tracer.__instancecheck__


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


# A pipeline in which the plan drives every region, since nothing makes kernels of it whole.
DRIVEN = {"remove": ["raise-loops", "sequential"]}
