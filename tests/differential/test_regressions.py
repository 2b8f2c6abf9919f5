"""Programs that the long mode found to fail, each shrunk and on a target that showed it."""

import pytest

from differential.compare import faults
from differential.oracle import Case
from differential.program import Input, Program, Step

GPU_SCHEDULES = "reference:kernels+gpu-schedules"


def check(target, *lines, dynamic=False):
    program = Program(dict(enumerate(lines)), (len(lines) - 1,), dynamic)
    assert not faults([Case.of(program)], target)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("fill", "product"), [("1", "v1 @ v1.mT"), ("inf", "v1 @ v0.mT")])
def test_a_constant_operand_adds_nothing_past_the_depth_of_a_product(dtype, fill, product):
    constant = Step("exact", f"v0**0 * {fill}")
    check(GPU_SCHEDULES, Input(dtype, (9, 2)), constant, Step("total", product))


def test_one_row_of_windows_of_a_symbolic_length_is_no_race():
    x = Input("float32", (2,))
    check(GPU_SCHEDULES, x, x, Step("total", "np.correlate(v0, v1, 'full')"), dynamic=True)


def test_the_gradient_of_bfloat16_is_float64():
    check("reference", Input("bfloat16", (5,)), Step("formula", "np.gradient(v0)  # 4 * h * m"))


def test_a_16_bit_sum_rounds_once_with_its_initial_value():
    check("reference", Input("bfloat16", (99, 9)), Step("total", "np.sum(v0, 1, initial=2)"))


def test_the_square_of_booleans_has_numpys_dtype():
    check("reference", Input("bool", (3,)), Step("exact", "v0 ** 2"))
    check("reference", Input("bool", (), layout="F"), Step("exact", "v0 ** 2"))


@pytest.mark.parametrize(
    "text",
    [
        "np.ravel(v0, 'F')",
        "v0.T.ravel(order='F')",
        "v0.T.reshape(2, -1, order='F')",
        "np.reshape(v0, (4, 6), 'F')",
        "np.reshape(v0, (-1, 3), order='F').reshape(3, 8)",
    ],
)
def test_a_write_shows_through_a_column_major_reshape_only_if_numpy_makes_a_view(text):
    write = Step("write", "v1[1] = 7")
    check("reference", Input("int32", (2, 3, 4)), Step("move", text), write, Step("move", "v1.T"))


@pytest.mark.parametrize(
    "text",
    [
        *(f"np.{name}(v0, ())" for name in ("expand_dims", "tile", "roll")),
        *(f"np.{name}(v0)" for name in ("copy", "imag", "squeeze")),
        "np.pad(v0, 1)",
        "np.isin(v0, v0)",
        "np.select([v0 > 0], [v0])",
        "np.median(v0, keepdims=True)",
        "np.tensordot(v0, v0, 0)",
        "np.vecdot([v0], [v0])",
        "np.squeeze([v0])",
        "np.broadcast_arrays(v0, 1)[0]",
        "np.full_like(0.5, v0)",
    ],
)
def test_a_result_of_rank_0_is_a_scalar_only_where_numpys_is(text):
    for layout in "CF":  # an array, and a scalar
        check("reference", Input("int32", (), layout=layout), Step("exact", text))


@pytest.mark.parametrize("where", ["cpu", GPU_SCHEDULES])
def test_attention_over_values_near_the_largest_float_does_not_overflow(where):
    check(
        where,
        Input("float32", (3, 1, 1)),
        Input("float32", (3, 1, 4)),
        Input("float32", (3, 4, 17), fill="special", seed=4),
        Step("total", "v0 @ v1"),
        Step("monotone", "v3 * 0.25"),
        Step("extreme", "v4.max(-1, keepdims=True)"),
        Step("monotone", "v4 - v5"),
        Step("elementary", "np.exp(v6)"),
        Step("total", "v7.sum(-1, keepdims=True)"),
        Step("monotone", "v7 / v8"),
        Step("total", "v9 @ v2"),
    )
