"""Traversals and substitution over kernel IR."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from treadle.ir._failure import Failure
from treadle.ir._indices._addressing import NEVER, simplify_mask
from treadle.ir._indices._index import Index, Size, Var, subexpressions, substitute
from treadle.ir._kernels._expr import (
    Access,
    Apply,
    Buffer,
    Expr,
    Holds,
    IndexValue,
    Load,
    Permute,
    Shuffle,
    Temp,
)
from treadle.ir._kernels._kernel import (
    Assert,
    Assign,
    AtomicAdd,
    Block,
    CheckIndex,
    For,
    If,
    Kernel,
    Let,
    Prefetch,
    Statement,
    Store,
)
from treadle.ir._kernels._mma import Mma

_VALUED = Let, Assign, Store, AtomicAdd, CheckIndex, Assert


def statements(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement in order, each loop or branch before those inside it."""
    for statement in block:
        yield statement
        if isinstance(statement, For):
            yield from statements(statement.body)
        elif isinstance(statement, If):
            yield from statements(statement.body + statement.otherwise)


def expressions(root: Statement | Expr) -> Iterator[Expr]:
    """The expressions under an expression or one statement, operands first; no nested block's."""
    found: list[Expr] = []
    if isinstance(root, Expr):
        _collect(root, found)
    elif isinstance(root, _VALUED):
        _collect(root.value, found)
    elif isinstance(root, If):
        _collect(root.condition, found)
    return iter(found)


def _collect(expr: Expr, found: list[Expr]) -> None:
    if type(expr) is Apply:
        for operand in expr.operands:
            _collect(operand, found)
    elif type(expr) is Permute:
        _collect(expr.vector, found)
    elif type(expr) is Shuffle:
        _collect(expr.value, found)
    elif type(expr) is Mma:
        for operand in (expr.left, expr.right, expr.addend):
            _collect(operand, found)
    found.append(expr)


def accesses(statement: Statement) -> Iterator[tuple[Access, bool]]:
    """What one statement reads and writes, in order, as (access, whether it writes)."""
    for expr in expressions(statement):
        if isinstance(expr, Load):
            yield expr.access, False
    if isinstance(statement, Store | AtomicAdd):
        yield statement.access, True


def written_buffers(block: Block) -> set[Buffer]:
    """The buffers that the block writes."""
    return {
        a.buffer for statement in statements(block) for a, writes in accesses(statement) if writes
    }


def indices_of(statement: Statement) -> Iterator[Index]:
    """Every index that one statement computes, leaving out those of nested blocks."""
    for access, _ in accesses(statement):
        yield from (access.offset, *access.mask)
    for expr in expressions(statement):
        if isinstance(expr, IndexValue):
            yield expr.index
        elif isinstance(expr, Holds):
            yield from expr.mask
    match statement:
        case Prefetch(access):
            yield access.offset
        case CheckIndex(var, _, mask):
            yield from (var.extent, *mask)
        case For(var, _, _, stop):
            yield from (var.extent, stop or 0)


def kernel_sizes(kernel: Kernel) -> tuple[Size, ...]:
    """The sizes that a launch must pass to the kernel, in order."""
    indices = [var.extent for var in kernel.groups]
    indices += [index for statement in statements(kernel.body) for index in indices_of(statement)]
    parts = (part for index in dict.fromkeys(indices) for part in subexpressions(index))
    return tuple(dict.fromkeys(part for part in parts if isinstance(part, Size)))


def takes_error_word(kernel: Kernel) -> bool:
    """Whether the kernel can fail the call, so that a launch must pass it the error word."""
    return any(isinstance(s, CheckIndex | Assert) for s in statements(kernel.body))


def failures_of(kernel: Kernel) -> tuple[Failure, ...]:
    asserts = (s for s in statements(kernel.body) if isinstance(s, Assert))
    return tuple(dict.fromkeys(statement.failure for statement in asserts))


def map_expr(expr: Expr, function: Callable[[Expr], Expr]) -> Expr:
    """Rebuild an expression from its leaves up, passing each part through `function`."""
    match expr:
        case Temp() | Load():
            pass
        case Apply(op, operands, dtype):
            expr = Apply(op, tuple([map_expr(operand, function) for operand in operands]), dtype)
        case Permute(vector, choice):
            expr = Permute(map_expr(vector, function), choice)
        case Shuffle(value, distance):
            expr = Shuffle(map_expr(value, function), distance)
        case Mma(left, right, addend):
            expr = Mma(*(map_expr(operand, function) for operand in (left, right, addend)))
    return function(expr)


def map_values(statement: Statement, function: Callable[[Expr], Expr]) -> Statement:
    """Pass each part of the expression that a statement holds through `function`, leaves first."""
    match statement:
        case Let() | Assign():
            return type(statement)(statement.temp, map_expr(statement.value, function))
        case Store() | AtomicAdd() | CheckIndex() | Assert():
            return attrs.evolve(statement, value=map_expr(statement.value, function))
        case If(condition):
            return attrs.evolve(statement, condition=map_expr(condition, function))
    return statement


def map_statements(block: Block, function: Callable[[Statement], Sequence[Statement]]) -> Block:
    """Replace each statement by what `function` returns for it, inner blocks first."""
    result: list[Statement] = []
    for statement in block:
        match statement:
            case For(_, body):
                result += function(attrs.evolve(statement, body=map_statements(body, function)))
            case If(condition, body, otherwise):
                branches = map_statements(body, function), map_statements(otherwise, function)
                result += function(If(condition, *branches))
            case _:
                result += function(statement)
    return tuple(result)


def branch(condition: Expr, body: Block, otherwise: Block = ()) -> Block:
    """An `If`, or just one of its arms when the condition is settled."""
    if isinstance(condition, Holds) and condition.mask in ((), NEVER):
        return otherwise if condition.mask else body
    return (If(condition, body, otherwise),) if body or otherwise else ()


def instantiate(
    block: Block, values: Mapping[Var, Index], buffers: Mapping[Buffer, Buffer] | None = None
) -> Block:
    """A copy of the block with variables and buffers replaced, and temporaries of its own."""
    fresh = {
        s.temp: Temp(s.temp.dtype, s.temp.lanes) for s in statements(block) if isinstance(s, Let)
    }

    checked = {s.var: Var(s.var.extent) for s in statements(block) if isinstance(s, CheckIndex)}
    values = {**checked, **values}

    def place(access: Access) -> Access:
        indices = tuple(substitute(index, values) for index in access.indices)
        buffer = buffers.get(access.buffer, access.buffer) if buffers else access.buffer
        return Access(buffer, indices, simplify_mask(access.mask, values), access.lane)

    def leaf(expr: Expr) -> Expr:
        match expr:
            case Temp():
                return fresh.get(expr, expr)
            case Load(access):
                return Load(place(access))
            case IndexValue(index, lane):
                return IndexValue(substitute(index, values), lane)
            case Holds(mask, lane):
                return Holds(simplify_mask(mask, values), lane)
        return expr

    def copy(original: Statement) -> Block:
        match statement := map_values(original, leaf):
            case Let(temp) | Assign(temp):
                return (attrs.evolve(statement, temp=fresh.get(temp, temp)),)
            case Store(access) | AtomicAdd(access) | Prefetch(access):
                return (attrs.evolve(statement, access=place(access)),)
            case CheckIndex(var, value, mask):
                return (CheckIndex(checked[var], value, simplify_mask(mask, values)),)
            case For(var, body, kind, stop) if stop is not None:
                return (For(var, body, kind, substitute(stop, values)),)
            case If(condition, body, otherwise):
                return branch(condition, body, otherwise)
        return (statement,)

    return map_statements(block, copy)
