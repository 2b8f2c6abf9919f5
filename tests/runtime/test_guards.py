"""Guards are exact: a program serves every size that it is right for, and no other."""

import itertools
import random

import numpy as np
import onnxruntime
import pytest
from encoder import Builder
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from targets import normal

import treadle

SIZES = [*itertools.product(range(7), repeat=2)]


def orders():
    """A guard comes from the first call that needs it, so the order of calls must not matter."""
    return SIZES, SIZES[::-1], random.Random(0).sample(SIZES, len(SIZES))


@pytest.mark.parametrize(
    "question",
    [
        lambda m, n: m > 3,
        lambda m, n: m <= n,
        lambda m, n: m == 0,
        lambda m, n: m == n,
        lambda m, n: m == 2 * n + 1,
        lambda m, n: m + n == 5,
        lambda m, n: m % 3 == 1,
        lambda m, n: m // 2 >= n,
        lambda m, n: m * n < 6,
        lambda m, n: m * n == 6,
    ],
)
def test_a_question_about_sizes_makes_one_program_for_each_answer(compiles, question):
    def function(a, b):
        return a[:, None] + b if question(a.shape[0], b.shape[0]) else a[:, None] * b

    for order in orders():
        compiled, before = treadle.jit(function, backend="reference", dynamic=True), compiles()
        for m, n in order:
            a, b = normal(m), normal(n, seed=1)
            np.testing.assert_array_equal(compiled(a, b), function(a, b), strict=True)
        assert compiles() - before == 2


TABLE = np.arange(4, dtype=np.float32)
# Each has the number of programs that it needs. Many have sizes that are errors.
GRAPHS = {
    "broadcast": (3, lambda b: b.Add("x", "y")),
    "expand": (3, lambda b: b.Expand("x", b.Shape("y"))),
    "slice to a size": (1, lambda b: b.Slice("x", [1], b.Shape("y"))),
    "slice from the end": (2, lambda b: b.Slice("x", b.Neg(b.Shape("y")), [2**63 - 1])),
    "slice backwards": (1, lambda b: b.Slice("x", b.Shape("y"), [-(2**63)], [0], [-2])),
    "add a slice of a table": (1, lambda b: b.Add("x", b.Slice(TABLE, [0], b.Shape("x")))),
    "add a slice of an input": (3, lambda b: b.Add("y", b.Slice("x", [0], b.Shape("y")))),
    "add to a concatenation": (2, lambda b: b.Add(b.Concat("x", TABLE[:2], axis=0), "y")),
    "reshape": (1, lambda b: b.Reshape("x", b.Concat(b.Add(b.Shape("y"), 1), [-1], axis=0))),
    "pad to a size": (
        1,
        lambda b: b.Pad("x", b.Concat([0], b.Sub(b.Shape("y"), b.Shape("x")), axis=0)),
    ),
    "tile": (1, lambda b: b.Tile("x", b.Shape("y"))),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_model_computes_and_refuses_what_onnx_runtime_does(compiles, name):
    (programs, build), b = GRAPHS[name], Builder(14)
    b.input("x", ["m"]), b.input("y", ["n"])
    proto, options = b.model(build(b)), onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    for order in orders():
        model, before = treadle.load(proto, backend="reference", dynamic=True), compiles()
        for m, n in order:
            given = {"x": normal(m), "y": normal(n, seed=1)}
            try:
                (expected,) = session.run(None, given)
            except (Fail, InvalidArgument, RuntimeException):
                with pytest.raises(treadle.InputError):
                    model.run(given)
            else:
                np.testing.assert_array_equal(*model.run(given).values(), expected, strict=True)
        assert compiles() - before == programs
