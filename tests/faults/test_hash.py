"""Programs share code only if they are the same (TVM #3267 and #17249)."""

import enum
import inspect
import itertools
import os
import subprocess
import sys

import attrs
import numpy as np
import pytest
from targets import normal

import treadle
from treadle import IRError, ir, ops
from treadle.ir import DType, Graph, Input, Map, Op, TensorType, Var
from treadle.pipeline import digest


def key(function, *arguments, **options):
    return treadle.jit(function, **options).lower(*arguments).key


def test_shapes_and_dtypes_give_distinct_keys_and_names_do_not(device):
    arrays = [*(normal(*s) for s in ((2, 3), (3, 2), (4, 3))), np.ones((2, 3), np.int32)]
    compiled = device.jit(lambda x: x + x, dynamic=False)
    keys = [compiled.lower(array).key for array in arrays]
    assert len(set(keys)) == 4
    assert keys == [key(lambda y: y + y, array, **device.options()) for array in arrays]
    for array in arrays:
        np.testing.assert_array_equal(compiled(array), array + array, strict=True)


def test_the_key_covers_pipeline_options_and_device():
    options = [
        {},
        {"pipeline": "gpu-schedules"},
        {"pipeline": {"options": {"fuse": {"max_ops": 3}}}},
        {"pipeline": {"remove": ["unroll"]}},
        {"pipeline": {"schedulers": ["naive"]}},
        {"backend": "reference:kernels"},
        {"dynamic": True},
    ]
    assert len({key(np.exp, np.ones(4, np.float32), **chosen) for chosen in options}) == len(
        options
    )


def test_floats_go_by_their_bits():
    x = np.ones(3, np.float32)
    assert key(lambda x: np.where(x > 0, x, np.nan), x) == key(
        lambda x: np.where(x > 0, x, np.nan), x
    )
    assert key(lambda x: x * 0.0, x) != key(lambda x: x * -0.0, x)
    assert len({digest(value) for value in (0, 0.0, -0.0, False, "0", b"0", (0,), None, ())}) == 9


def test_binders_count_by_place_and_type():
    a, b, c, wide = Var(4), Var(4), Var(4), Var(5)
    assert digest((a, b, a)) == digest((c, a, c))
    assert digest((a, b, a)) != digest((a, b, b))
    assert digest(a) != digest(wide)


def test_an_unknown_type_is_refused_with_its_place():
    with pytest.raises(IRError, match=r"builtins\.set cannot be hashed, in Slot\.data"):
        digest(ir.Slot(ir.Lifetime.CONSTANT, 4, {1}))


def test_shared_structure_is_hashed_once():
    x = y = Input(TensorType(DType.FLOAT32, (2,))).output()
    expr = ir.Literal(1, DType.FLOAT32)
    for _ in range(80):
        y, expr = Map(Op.ADD, (y, y)).output(), expr + expr
    assert digest((Graph((x,), (y,)), expr)) != digest((Graph((x,), (y.node.inputs[0],)), expr))


@pytest.mark.slow
def test_the_key_is_the_same_in_every_process():
    code = (
        "import numpy as np, treadle;"
        " print(treadle.jit(lambda x: x.var(1), dynamic=True).lower(np.ones((3, 4))).key)"
    )
    keys = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    }
    assert keys == {key(lambda x: x.var(1), np.ones((3, 4)), dynamic=True) + "\n"}


X, Y, SPARE = (Input(TensorType(DType.FLOAT32, (4, 4))).output() for _ in range(3))
N, V = ir.Size(), Var(4)
BUFFER, TEMP = ir.Buffer(DType.FLOAT32, (4,)), ir.Temp(DType.FLOAT32)
ACCESS, ONE, AXES = BUFFER[V], ir.Literal(1, DType.FLOAT32), ir.axes_of((4, 4))
POSITIONS = Input(TensorType(DType.INT64, (2,))).output()
BODY, FLAG = Graph((Y,), (Y,)), Input(TensorType(DType.BOOL, ())).output()
SAMPLES = [
    *(N, V, V + 1, V // 3, V % 3, ir.minimum(V, 2), X.type, Graph((X,), (X,))),
    *(
        X.node,
        ops.constant(1.0).node,
        ir.Iota(AXES, 1),
        ir.View(X, AXES, AXES),
        Map(Op.ADD, (X, Y)),
    ),
    *(
        ir.Reduce(ops.Fold(Op.ADD), (X,), (0,)),
        ir.Gather(X, POSITIONS, 0),
        ir.Fused(Graph((Y,), (Y,)), (X,)),
    ),
    *(ops.MatMul(X, Y), ops.Softmax(X, (0,)), ops.Standardise(X, Y, (0,)), ops.Concat((X, Y), 0)),
    *(ops.Fold(Op.ADD), ops.ArgExtreme(Op.MIN), ops.Welford(), ops.LogSumExp()),
    ops.Together((ops.Welford(),), ((DType.FLOAT32,),)),
    ir.Check(X, Map(Op.EQ, (X, Y)).output(), "no"),
    ir.Scan(ops.Fold(Op.ADD), (X,), 0),
    *(ir.Complex(X, Y), ir.Parts(ops.complex(X, Y)), ir.Interleave(X, Y)),
    *(ops.TransposedConvolution(X, X, ()), ops.WeightGradient(X, X, ())),
    *(ops.Window(3), ops.Convolution(X, Y, ()), ops.Attention(X, Y, X, (), Graph((Y,), (Y,)))),
    ir.Scatter(X, Input(TensorType(DType.INT64, (4,))).output(), Y, 0),
    ir.KernelCall(ir.Kernel((), (), (), (), ()), (ir.Buffer(X.dtype, X.shape),), (BUFFER,), (X,)),
    *(BUFFER, ACCESS, TEMP, ONE, ONE + ONE, ir.Load(ACCESS), ir.IndexValue(V), ir.Holds((V,))),
    *(
        ir.Permute(TEMP, (0,)),
        ir.Shuffle(TEMP, 1),
        ir.Mma(TEMP, TEMP, TEMP),
        ir.Let(TEMP, ONE),
        ir.Assign(TEMP, ONE),
        ir.Store(ACCESS, ONE),
    ),
    *(
        ir.AtomicAdd(ACCESS, ONE),
        ir.Prefetch(ACCESS),
        ir.CheckIndex(V, ONE),
        ir.Assert(ONE, ir.Failure("no")),
        ir.Failure("no"),
        ir.For(V, ()),
        ir.If(ONE, ()),
    ),
    *(ir.Barrier(), ir.Kernel((), (), (), (), ()), ir.Traits(device_class=ir.DeviceClass.CPU)),
    *(ir.Slot(ir.Lifetime.INPUT, 4), ir.Launch(0, (), (), 1, ()), ir.Plan((), (), (), (), (), ())),
    *(ir.Update(X, Y, AXES, AXES), ir.BindSize(ops.constant(1, DType.INT64), N)),
    *(ir.Stage(BODY, (X,)), ir.Loop(BODY, (X,), N, 3), ir.Cond(FLAG, (X,), BODY, BODY)),
    *(ir.Requirement(N, ir.Failure("no")), ir.ReadSize(N, 0, ir.Failure("no"))),
    *(ir.Allocate(0, 4), ir.Swap(0, 1), ir.SetSizes((N,), (1,))),
    *(ir.Branch(0, (), ()), ir.Repeat(N, 3, None, (), ())),
    *(ir.While(TEMP, ()), ir.BindIndex(V, ONE, ir.Failure("no")), ir.StopIfFailed(), ir.Stop()),
    ops.Samples(2, 0, 1, 1),
    ops.OrderStatistics(X, ops.cast(Y, DType.INT64), 0, False),
    ops.BinarySearch(ops.arange(3), ops.arange(2), False),
    *(ops.Sort(X, 0, False), ops.Fourier(X, Y, 0), ops.Lapack((X,), "inv")),
    ops.Compress(X, Map(Op.EQ, (X, Y)).output(), 0, 3),
]
# Labels, the numbers that give variables their identity, and what a node derives from its fields.
# What `_origin` knows of a size is in the graph's stages by the time that it is hashed.
UNCOUNTED = {"label", "_serial", "_scope", "_origin", "types", "inputs", "_values"}


def test_there_is_a_sample_of_every_ir_class():
    classes = {c for module in (ir, ops) for _, c in inspect.getmembers(module, inspect.isclass)}
    abstract = {ir.Node, ir.Opaque, ir.Composite, ir.Control, ir.HostCall, ir.Reducer, ir.Value}
    builders = {ops.Cell}  # no graph holds one
    assert {c for c in classes if attrs.has(c)} - abstract - builders == set(map(type, SAMPLES))


def another(value):
    if isinstance(value, enum.Enum):
        return next(member for member in type(value) if member is not value)
    if isinstance(value, ir.Value):
        return SPARE
    if isinstance(value, Graph):
        return attrs.evolve(value, outputs=value.outputs * 2)
    if isinstance(value, tuple):
        return (*value, *value[-1:]) if value else (N,)
    return not value if isinstance(value, bool) else 12345


def whole_digest(sample):
    if isinstance(sample, ir.Node):
        return digest(Graph((SPARE, Y, POSITIONS, *[X] * (sample.name != "input")), sample.outputs))
    return digest(sample)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)
def test_changing_any_one_field_changes_the_hash(sample):
    cls = type(sample)
    fields = [f.name for f in attrs.fields(cls)]
    counted = [
        name
        for name in fields
        if name not in UNCOUNTED or (name == "inputs" and not isinstance(sample, ir.Node))
    ]
    assert counted or cls in (ir.Size, ops.LogSumExp, ir.StopIfFailed, ir.Stop)
    for name in counted:
        changed = object.__new__(cls)  # no constructor, which would refuse most of these
        for field in fields:
            value = {} if field == "_values" else getattr(sample, field)
            object.__setattr__(changed, field, another(value) if field == name else value)
        if hasattr(sample, "_attrs_cached_hash"):
            object.__setattr__(changed, "_attrs_cached_hash", None)
        assert whole_digest(changed) != whole_digest(sample), name


def test_it_counts_which_size_a_body_uses_and_what_is_required_of_it():
    def key_of(choose, limit=9):
        def outer(i, x):
            count = ops.run_time_size(ops.size_value(i))
            ir.require(ir.below(count, limit), "no")

            def inner(j, y):
                return [ops.add(y, ops.cast(ops.size_value(choose(N, i, count, j)), y.dtype))]

            return ops.loop(inner, [x], trips=N + i + count)

        return digest(ir.staged(Graph((X,), tuple(ops.loop(outer, [X], trips=N)), (N,))))

    def weighted(weights):
        return lambda *sizes: sum(w * size for w, size in zip(weights, sizes, strict=True))

    choices = [weighted(weights) for weights in itertools.permutations((1, 2, 3, 4))]
    assert len({*map(key_of, choices), key_of(choices[0], limit=8)}) == 25
    assert key_of(choices[0]) == key_of(choices[0])
