import pytest

from treadle import IRError
from treadle.ir import (
    Access,
    Buffer,
    CheckIndex,
    DType,
    For,
    Kernel,
    KernelBuilder,
    Let,
    Literal,
    Load,
    LoopKind,
    Size,
    Space,
    Store,
    Temp,
    Var,
    below,
    format_kernel,
)
from treadle.ir._verify import verify_kernel

X = Buffer(DType.FLOAT32, (8,), label="x")
ONE, T = Literal(1, DType.FLOAT32), Var(8)


def test_a_built_kernel_verifies_and_prints():
    builder, n = KernelBuilder("double"), Size("n")
    data = Buffer(DType.FLOAT32, (n,), label="data")
    at = builder.group((n + 31) // 32) * 32 + builder.thread(32)
    with builder.when(below(at, n)):
        builder.store(data[at], builder.let(Load(data[at])) * 2)
    kernel = builder.finish()
    verify_kernel(kernel)
    assert format_kernel(kernel).splitlines() == [
        "version 1",
        "size n",
        'kernel "double" {',
        "  global data_0: float32(n)",
        "  group group_0 < ((n + 31) // 32)",
        "  thread thread_1 < 32",
        "  if holds(n - 32*group_0 - thread_1 - 1 >= 0) {",
        "    v_0: float32 = data_0[32*group_0 + thread_1]",
        "    data_0[32*group_0 + thread_1] = mul(v_0, 2.0)",
        "  }",
        "}",
    ]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (Store(X[Var(8)], ONE), "outside its scope"),
        (Store(X[0], Temp(DType.FLOAT32)), "temporary"),
        (Store(Access(X, (0, 0)), ONE), "rank 1 gets 2"),
        (Store(X[0], Literal(1, DType.INT32)), "found 1 x int32"),
        (Store(Buffer(DType.FLOAT32, (1,), Space.LOCAL)[0], ONE), "not declared"),
        (Let(Temp(DType.FLOAT32), Load(Access(X, (0,), (), Var(4)))), "found 4 x"),
        (Store(Access(X, (0,), (), Var(3)), ONE), "3 lanes"),
        (For(Var(Size()), (), LoopKind.UNROLL), "constant extent"),
        (CheckIndex(T, Literal(0, DType.INT32)), "declared twice"),
    ],
)
def test_the_verifier_refuses(statement, message):
    with pytest.raises(IRError, match=message):
        verify_kernel(Kernel((X,), (), (), (T,), (statement,)))
