"""A new statement or expression is walked from its fields, and refused where its meaning counts."""

import typing

import attrs
import numpy as np
import pytest

from treadle import IRError
from treadle.ir import (
    NEVER,
    Access,
    Barrier,
    Block,
    Buffer,
    CheckIndex,
    DeviceClass,
    DType,
    Expr,
    For,
    Hazard,
    Holds,
    If,
    Index,
    Kernel,
    Let,
    Literal,
    Load,
    LoopKind,
    Mask,
    NameSupply,
    Prefetch,
    Size,
    Space,
    Statement,
    Store,
    Temp,
    Traits,
    Var,
    While,
    accesses,
    below,
    expressions,
    format_kernel,
    indices_of,
    instantiate,
    interpret,
    kernel_sizes,
    map_accesses,
    map_statements,
    map_values,
    statements,
    written_buffers,
)
from treadle.ir._fields import DECLARED, READ, WRITTEN
from treadle.ir._indices._addressing import plain_mask
from treadle.ir._kernels._bounds import check_bounds
from treadle.ir._kernels._children import FIELDS
from treadle.ir._verify import verify_kernel
from treadle.pipeline import Context
from treadle.pipeline._races._checker import find_race
from treadle.plugins.barrier._insert import InsertBarriers
from treadle.plugins.cfamily import emit_kernel, serialise_threads
from treadle.plugins.cuda._dialect import CudaC
from treadle.plugins.loops._vectorize import VectorizeLoops

FLOAT = DType.FLOAT32
X, Y = Buffer(FLOAT, (8,), label="x"), Buffer(FLOAT, (8,), label="y")
ONE, TWO, T, N = Literal(1, FLOAT), Literal(2, FLOAT), Var(8), Size("n")
GPU = Context(Traits(device_class=DeviceClass.GPU), ())


@attrs.frozen(eq=False)
class Until:
    condition: Expr
    body: Block


@attrs.frozen(eq=False)
class Copy:
    ticket: Temp = attrs.field(metadata=DECLARED)
    source: Access = attrs.field(metadata=READ)
    target: Access = attrs.field(metadata=WRITTEN)
    count: Index | None = None
    mask: Mask = attrs.field(default=(), converter=plain_mask)
    stage: int = 0


@attrs.frozen(eq=False)
class Blend(Expr):
    choices: tuple[Expr, ...]
    which: Index
    otherwise: Expr | None = None

    @property
    def dtype(self):
        return FLOAT


def nested():
    ticket = Temp(DType.INT32)
    copy = Copy(ticket, X[T], Y[7 - T], N + T, below(T, 4), stage=3)
    store = Store(Y[T], Blend((Load(X[T + 1]), ONE), T % 2, ticket))
    return Until(Load(X[0]) < ONE, (copy, store)), copy, store


def test_new_nodes_are_walked():
    loop, copy, store = nested()
    assert list(statements([loop])) == [loop, copy, store]
    assert list(expressions(store)) == [*store.value.choices, copy.ticket, store.value]
    assert list(expressions(loop))[-1] is loop.condition
    assert list(accesses(copy)) == [(X[T], False), (Y[7 - T], True)]
    assert list(accesses(store)) == [(X[T + 1], False), (Y[T], True)]
    assert list(indices_of(copy)) == [T, 7 - T, N + T, 3 - T]
    assert list(indices_of(store)) == [T + 1, T, T % 2]
    assert written_buffers((Until(ONE < TWO, (copy,)),)) == {Y}
    assert kernel_sizes(Kernel((X, Y), (), (), (T,), (loop,))) == (N,)


def test_new_nodes_are_substituted():
    loop, old, _ = nested()
    other = Buffer(FLOAT, (8,))
    (new,) = instantiate((loop,), {T: 5}, {X: other})
    copy, store = new.body
    assert list(accesses(new)) == [(other[0], False)]
    assert (copy.source, copy.target, copy.count) == (other[5], Y[2], N + 5)
    assert (copy.mask, copy.stage) == (NEVER, 3)
    assert (store.value.choices[0].access, store.value.which) == (other[6], 1)
    assert store.value.otherwise is copy.ticket is not old.ticket


def test_new_nodes_are_rebuilt():
    loop, copy, store = nested()
    (new,) = map_statements((loop,), lambda s: [] if s is copy else [s])
    assert (type(new), new.condition, new.body) == (Until, loop.condition, (store,))
    blend = map_values(store, lambda e: TWO if e is ONE else e).value
    assert (blend.choices, blend.which) == ((store.value.choices[0], TWO), T % 2)
    moved = map_accesses(copy, lambda access: access.buffer[0])
    assert (moved.source, moved.target, moved.ticket) == (X[0], Y[0], copy.ticket)


def test_bounds_are_checked_inside_new_nodes():
    (loop,) = check_bounds(Kernel((X, Y), (), (), (T,), nested()[:1])).body
    _, check, store = loop.body
    assert isinstance(check.body[0], CheckIndex)
    assert store.value.choices[0].access.mask == below(T, 7)


def kernel_of(statement, threads=(T,)):
    return Kernel((X, Y), (), (), threads, (If(Holds(()), (statement,)),))


READERS = {
    "verifier": verify_kernel,
    "interpreter": lambda kernel: interpret(kernel, [np.zeros(32, np.uint8)] * 2, []),
    "printer": format_kernel,
    "emitter": lambda kernel: emit_kernel(kernel, NameSupply(), CudaC()),
    "barrier pass": lambda kernel: InsertBarriers().run(kernel, GPU),
    "race checker": find_race,
}
UNKNOWN = {
    "Until": Until(ONE < TWO, ()),
    "Copy": Copy(Temp(FLOAT), X[0], Y[0]),
    "Blend": Let(Temp(FLOAT), Blend((ONE,), 0) + 1),
}


@pytest.mark.parametrize("name", UNKNOWN)
@pytest.mark.parametrize("reader", READERS)
def test_what_needs_a_meaning_refuses_a_new_node(reader, name):
    READERS[reader](kernel_of(Store(Y[T], ONE)))
    with pytest.raises(IRError, match=f"the {reader} has no rule for {name}"):
        READERS[reader](kernel_of(UNKNOWN[name]))


@pytest.mark.parametrize("name", UNKNOWN)
def test_the_race_checker_refuses_a_new_node_in_a_kernel_of_one_thread(name):
    with pytest.raises(IRError, match=f"has no rule for {name}"):
        find_race(kernel_of(UNKNOWN[name], threads=()))


def test_a_new_statement_around_a_barrier_is_not_dropped_on_a_cpu():
    with pytest.raises(IRError, match="cannot cut Until at its barriers"):
        serialise_threads(kernel_of(Until(ONE < TWO, (Barrier(),))))


@pytest.mark.parametrize("statement", [Store(Y[T], Blend((ONE, TWO), T % 2)), UNKNOWN["Copy"]])
def test_a_loop_with_a_new_node_is_not_vectorised(statement):
    kernel = Kernel((X, Y), (), (), (), (For(T, (statement,), LoopKind.VECTOR),))
    (loop,) = VectorizeLoops().run(kernel, GPU).body
    assert (loop.kind, loop.body) == (LoopKind.SERIAL, (statement,))


@pytest.mark.parametrize(
    "hint", [Access, list[Expr], tuple[Block, ...], tuple[tuple[Expr, int], ...], object]
)
def test_a_field_that_could_hide_children_is_refused(hint):
    odd = attrs.frozen(type("Odd", (), {"__annotations__": {"part": hint}}))
    with pytest.raises(IRError, match=r"which children Odd\.part holds"):
        list(statements([odd(None)]))


def test_an_expression_with_an_effect_is_refused():
    @attrs.frozen(eq=False)
    class Exchange(Expr):
        access: Access = attrs.field(metadata=WRITTEN)

    with pytest.raises(IRError, match="Exchange has an effect"):
        expressions(Exchange(X[0]))


def test_every_built_in_node_has_fields_that_can_be_walked():
    built_in = [cls for cls in Expr.__subclasses__() if cls.__module__.startswith("treadle.")]
    assert Load in built_in
    for cls in (*typing.get_args(Statement), *filter(attrs.has, built_in)):
        assert len(FIELDS[cls].blocks) == {For: 1, While: 1, If: 2}.get(cls, 0)


def test_the_reasons_of_a_barrier_follow_their_buffers():
    (barrier,) = instantiate((Barrier(((X, Hazard.READ_AFTER_WRITE),)),), {}, {X: Y})
    assert barrier.reasons == ((Y, Hazard.READ_AFTER_WRITE),)


def test_a_prefetch_follows_a_private_buffer_across_a_barrier():
    own = Buffer(FLOAT, (2,), Space.PRIVATE)
    body = Store(own[0], ONE), Barrier(), Prefetch(own[0]), Store(Y[T], Load(own[0]))
    serial = serialise_threads(Kernel((Y,), (own,), (), (T,), body))
    (hint,) = (s for s in statements(serial.body) if isinstance(s, Prefetch))
    assert hint.access.buffer in serial.allocations
