"""The verifiers of graph IR and kernel IR."""

from collections.abc import Iterable

import attrs

from treadle._errors import IRError
from treadle.ir._graphs._control import Control, Loop, Stage
from treadle.ir._graphs._graph import Graph, Node, not_staged
from treadle.ir._graphs._primitives import Fused, Input, sizes_of
from treadle.ir._indices._addressing import format_index
from treadle.ir._indices._index import Index, Size, Var, sizes_in, variables
from treadle.ir._kernels._children import unknown_node
from treadle.ir._kernels._expr import (
    SUBGROUP,
    Access,
    Apply,
    Expr,
    Holds,
    IndexValue,
    Literal,
    Load,
    Permute,
    Shuffle,
    Space,
    Temp,
)
from treadle.ir._kernels._kernel import (
    Assert,
    Assign,
    AtomicAdd,
    Barrier,
    BindIndex,
    Block,
    CheckIndex,
    For,
    If,
    Kernel,
    Let,
    LoopKind,
    Prefetch,
    Statement,
    Stop,
    StopIfFailed,
    Store,
    While,
)
from treadle.ir._kernels._mma import Mma
from treadle.ir._kernels._walk import expressions, statements
from treadle.ir._types import DType

VECTOR_LENGTHS = (1, 2, 4, 8, 16, 32)


def _require(holds: object, message: str) -> None:
    if not holds:
        raise IRError(message)


def _unlisted_input(node: Input) -> IRError:
    label = f"{node.label!r} " if node.label else ""
    return IRError(
        f"the graph uses an input that it does not list: {label}of type {node.type}. A front end"
        " lists weights too in Graph(inputs, ...). A pass cannot add an input: it derives a new"
        " weight from an old one, with treadle.ops or a host call."
    )


def _unlisted_size(node: Node, size: Size) -> IRError:
    if size._origin:
        return not_staged(size)
    return IRError(
        f"{node.name} uses the size {size.label!r}, which is not listed. Put that very object in"
        " Graph(..., sizes): another Size with the same label is a different size."
    )


def verify_graph(graph: Graph, _outer: frozenset[Size] = frozenset()) -> None:
    """Check what a node cannot check when it is made: that the graph is closed."""
    _require(len(set(graph.inputs)) == len(graph.inputs), "the graph lists an input twice")
    known, regions = frozenset(graph.sizes), []
    bound = set(known | _outer)
    for node in graph.nodes:
        if isinstance(node, Input):
            raise _unlisted_input(node)
        if isinstance(node, Control):
            used = node.needs
            _bind_once(node.binds, bound)
            regions.append(node)
        else:
            made = (value.type for value in node.inputs if isinstance(value.node, Control))
            extents = (e for type_ in (*node.types, *made) for e in type_.shape)
            used = frozenset(s for e in extents if not isinstance(e, int) for s in sizes_in(e))
        for size in used - known:
            raise _unlisted_size(node, size)
        if isinstance(node, Fused):
            verify_graph(attrs.evolve(node.body, sizes=graph.sizes), _outer)
    for region in regions:
        outer = bound.difference(region.binds) if isinstance(region, Stage) else set(bound)
        if isinstance(region, Loop):
            _bind_once([region.counter], outer)
        for body in region.bodies:
            verify_graph(body, frozenset(outer))


def _bind_once(sizes: Iterable[Size], bound: set[Size]) -> None:
    """Binding a size again would change the extents of values that are still in use."""
    for size in sizes:
        _require(size not in bound, f"the size {size.label!r} is given a value twice")
        bound.add(size)


def verify_sizes(graph: Graph) -> None:
    """Check the sizes in attributes too, which is too slow to do after every pass."""
    for node in graph.nodes:
        if isinstance(node, Control):
            for body in node.bodies:
                verify_sizes(body)
        else:
            for size in sizes_of(node).difference(graph.sizes):
                raise _unlisted_size(node, size)


def verify_kernel(kernel: Kernel) -> None:
    """Check scopes, types, vector lengths and memory spaces. Races have a checker of their own."""
    for buffer in kernel.parameters:
        _require(buffer.space is Space.GLOBAL, "a parameter must be a global buffer")
    for buffer in kernel.allocations:
        _require(buffer.space is not Space.GLOBAL, "a kernel cannot allocate a global buffer")
        _require(
            isinstance(buffer.size, int), f"a {buffer.space.value} buffer needs a constant size"
        )
    for var in kernel.threads:
        _require(isinstance(var.extent, int) and var.extent > 0, "thread extents must be constant")
    scope: set[object] = set()
    for name in (*kernel.parameters, *kernel.allocations, *kernel.groups, *kernel.threads):
        _declare(name, scope)
    _verify_block(kernel.body, scope)
    if kernel.thread_count % SUBGROUP:
        used = {type(e) for statement in statements(kernel.body) for e in expressions(statement)}
        for kind, what in ((Shuffle, "a shuffle"), (Mma, "an mma")):
            _require(kind not in used, f"{what} needs a multiple of {SUBGROUP} threads")


def _declare(name: object, scope: set[object]) -> None:
    _require(name not in scope, f"a {type(name).__name__} is declared twice in one scope")
    if isinstance(name, Var):
        _require(not variables(name.extent), "an extent cannot use a variable; use a loop's stop")
    scope.add(name)


def _verify_block(block: Block, outer: set[object]) -> None:
    scope = set(outer)
    for statement in block:
        verify_statement(statement, scope)


def verify_statement(statement: Statement, scope: set[object]) -> None:
    """Check one statement, and add what it declares to `scope`."""
    for expr in expressions(statement):
        _verify_expr(expr, scope)
    match statement:
        case Let(temp, value):
            _verify_fit(value, temp.dtype, temp.lanes)
            _declare(temp, scope)
        case Assign(temp, value):
            _verify_expr(temp, scope)
            _verify_fit(value, temp.dtype, temp.lanes)
        case Store(access, value):
            _verify_access(access, scope)
            _verify_fit(value, access.buffer.dtype, access.lanes)
        case AtomicAdd(access, value):
            _verify_access(access, scope)
            _verify_fit(value, access.buffer.dtype, 1)
            _require(
                access.lane is None and value.dtype.itemsize == 4,
                "an atomic add takes one element of four bytes",
            )
        case Prefetch(access):
            _verify_access(access, scope)
        case CheckIndex(var, value, mask):
            _require(value.dtype.kind in "iu" and value.lanes == 1, "an index must be one integer")
            _verify_indices(mask, None, scope)
            _declare(var, scope)
        case Assert(value):
            _verify_fit(value, DType.BOOL, value.lanes)
        case BindIndex(var, value):
            _verify_fit(value, DType.INT64, 1)
            _declare(var, scope)
        case While(flag, body):
            _require(isinstance(flag, Temp), "the flag of a while loop must be a temporary")
            _verify_fit(flag, DType.BOOL, 1)
            _verify_block(body, scope)
        case For(var, body, kind, stop):
            _require(
                kind is LoopKind.SERIAL or (isinstance(var.extent, int) and stop is None),
                f"a loop marked {kind.value} needs a constant extent",
            )
            _verify_indices([stop or 0], None, scope)
            inner = set(scope)
            _declare(var, inner)
            _verify_block(body, inner)
        case If(condition, body, otherwise):
            _verify_fit(condition, DType.BOOL, 1)
            _verify_block(body, scope)
            _verify_block(otherwise, scope)
        case Barrier() | StopIfFailed() | Stop():
            pass
        case _:
            raise unknown_node(statement, "the verifier")


def _verify_fit(value: Expr, dtype: DType, lanes: int) -> None:
    if value.dtype is not dtype or value.lanes not in (1, lanes):
        raise IRError(f"expected {lanes} x {dtype}, found {value.lanes} x {value.dtype}")


def _verify_expr(expr: Expr, scope: set[object]) -> None:
    if expr.lanes not in VECTOR_LENGTHS:
        raise IRError(f"a vector cannot have {expr.lanes} lanes")
    match expr:
        case Temp():
            _require(expr in scope, "a temporary is used outside its scope")
        case Apply(op, operands, dtype):
            result = op._result([operand.dtype for operand in operands], dtype)
            _verify_fit(expr, result, expr.lanes)
            for operand in operands:
                _verify_fit(operand, operand.dtype, expr.lanes)
        case Literal():
            pass
        case Load(access):
            _verify_access(access, scope)
        case IndexValue(index, lane):
            _verify_indices([index], lane, scope)
        case Holds(mask, lane):
            _verify_indices(mask, lane, scope)
        case Shuffle(value, distance):
            _require(value.lanes == 1, "a shuffle takes a scalar")
            _require(distance in (1, 2, 4, 8, 16), f"a shuffle cannot have the distance {distance}")
        case Mma(left, right, addend):
            half = left.dtype
            _require(half.accumulator is not half, f"an mma takes 16-bit floats, not {half}")
            _verify_fit(left, half, 8)
            _verify_fit(right, half, 4)
            _verify_fit(addend, DType.FLOAT32, 4)
        case Permute(vector, choice):
            _require(all(0 <= k < vector.lanes for k in choice), "a lane is out of range")
        case _:
            raise unknown_node(expr, "the verifier")


def _verify_access(access: Access, scope: set[object]) -> None:
    buffer = access.buffer
    _require(buffer in scope, f"buffer {buffer.label!r} is not declared")
    _require(access.lanes in VECTOR_LENGTHS, f"a vector cannot have {access.lanes} lanes")
    if len(access.indices) != len(buffer.shape):
        raise IRError(
            f"{buffer.label!r} of rank {len(buffer.shape)} gets {len(access.indices)} indices"
        )
    _verify_indices(access.indices + access.mask, access.lane, scope)


def _verify_indices(indices: Iterable[Index], lane: Var | None, scope: set[object]) -> None:
    _require(lane not in scope, "a lane variable is also a loop variable")
    for index in indices:
        if variables(index).difference(scope, [lane]):
            raise IRError(f"the index {format_index(index)} uses a variable outside its scope")
