"""A requirement is tested on each path that states it, and on no other."""

import numpy as np
import pytest

import treadle
from treadle import InputError, ops
from treadle.ir import CheckError, DType, Graph, Input, Size, TensorType, below, require

FLAG = Input(TensorType(DType.BOOL, ())).output()
YES, NO = np.array(True), np.array(False)


def vector(length, **options):
    return Input(TensorType(DType.INT64, (length,)), **options).output()


def compiled(inputs, outputs, sizes=(), **options):
    graph = Graph(tuple(inputs), tuple(outputs), sizes)
    return treadle.compile(graph, backend="reference:kernels", **options)


@pytest.mark.parametrize("is_weight", [True, False], ids=["a constant", "a size of the call"])
def test_one_that_is_known_to_be_false_fails_only_if_its_branch_is_taken(is_weight):
    sizes = () if is_weight else (Size("n"),)
    x, array = vector(*sizes or [3], fixed=is_weight, label="x"), np.arange(3)

    def fifth():
        require(below(4, x.shape[0]), "too short")
        return [ops.add(ops.view(x, [], lambda _: [4]), 1)]

    outputs = ops.cond(FLAG, fifth, lambda: [ops.constant(-1, x.dtype)])
    run = compiled([FLAG, x], outputs, sizes, weights={"x": array} if is_weight else {})
    given = [] if is_weight else [array]
    assert run(NO, *given) == [-1]
    with pytest.raises(CheckError, match="too short"):
        run(YES, *given)
    if not is_weight:
        assert run(YES, np.arange(9)) == [5]


def test_a_loop_may_index_an_array_that_starts_empty():
    def step(i, found):
        def doubled():
            return [ops.multiply(ops.take_points(found, [ops.constant([-1], DType.INT64)]), 2)]

        first = ops.constant([1], DType.INT64)
        (new,) = ops.cond(ops.less(0, ops.size_value(i)), doubled, lambda: [first])
        return [ops.concatenate([found, new], 0)]

    x = vector(0)
    assert compiled([x], ops.loop(step, [x], trips=4))(np.arange(0))[0].tolist() == [1, 2, 4, 8]


def test_a_scatter_into_an_empty_array_fails_only_if_its_branch_is_taken():
    x, y = vector(0), vector(1)
    run = compiled([FLAG, x, y], ops.cond(FLAG, lambda: [ops.put_points(x, [y], y)], lambda: [x]))
    assert run(NO, np.arange(0), np.arange(1))[0].shape == (0,)
    with pytest.raises(InputError, match="out of range for an axis of length 0"):
        run(YES, np.arange(0), np.arange(1))


def test_one_on_the_size_of_an_output_is_tested_though_no_op_uses_that_size():
    x, y = vector(2), vector(5)
    (chosen,) = ops.cond(FLAG, lambda: [x], lambda: [y])
    require(below(chosen.shape[0], 4), "too long")
    run = compiled([FLAG, x, y], [chosen])
    assert run(YES, np.arange(2), np.arange(5))[0].tolist() == [0, 1]
    with pytest.raises(CheckError, match="too long"):
        run(NO, np.arange(2), np.arange(5))
