"""Which kernels fetch a later row, and which addresses they ask for."""

import numpy as np
from targets import softmax

import treadle
from treadle.ir import Prefetch, evaluate_index, statements, variables


def hints(function, shape):
    lowered = treadle.jit(function, backend="cpu").lower(np.empty(shape, np.float32))
    found = (s for kernel in lowered.kernels for s in statements(kernel.ir.body))
    return [statement.access for statement in found if isinstance(statement, Prefetch)]


def test_a_softmax_looks_two_rows_ahead_in_its_input_and_output():
    firsts = {}
    for access in hints(softmax, (2048, 512)):
        offset = evaluate_index(access.offset, dict.fromkeys(variables(access.offset), 0))
        firsts.setdefault(access.buffer, offset)
    assert list(firsts.values()) == [1024, 1024]


def test_small_arrays_and_single_passes_are_left_to_the_hardware():
    assert not hints(softmax, (64, 512))
    assert not hints(lambda x: x.sum(1), (2048, 512))
