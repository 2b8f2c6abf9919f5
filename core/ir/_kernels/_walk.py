"""Traversals and substitution over kernel IR. They find each node's children from its fields."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from treadle.ir._failure import Failure
from treadle.ir._indices._addressing import NEVER, simplify_mask
from treadle.ir._indices._index import Index, Size, Var, subexpressions, substitute
from treadle.ir._kernels._children import FIELDS, children, rebuild
from treadle.ir._kernels._expr import Access, Buffer, Expr, Holds, Temp
from treadle.ir._kernels._kernel import (
    Assert,
    BindIndex,
    Block,
    CheckIndex,
    If,
    Kernel,
    Statement,
    StopIfFailed,
)

_ACCESS_ROLES = ("reads", "writes", "hints")
_kernel_indices = weakref.WeakKeyDictionary[Kernel, tuple[Index, ...]]()


def statements(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement in order, each loop or branch before those inside it."""
    for statement in block:
        yield statement
        for name in FIELDS[type(statement)].blocks:
            yield from statements(getattr(statement, name))


def expressions(root: Statement | Expr) -> Iterator[Expr]:
    """The expressions in an expression or in one statement, each after its operands.

    Those in the blocks of a loop or a branch are left out.
    """
    found = _operands_under(root, [])
    return iter([*found, root] if isinstance(root, Expr) else found)


def _operands_under(node: Statement | Expr, found: list[Expr]) -> list[Expr]:
    """Add them to `found`. This is the innermost loop of most passes, so it inlines `children`."""
    for name in FIELDS[type(node)].operands:
        value = getattr(node, name)
        for operand in (value,) if isinstance(value, Expr) else value or ():
            if FIELDS[type(operand)].operands:
                _operands_under(operand, found)
            found.append(operand)
    return found


def accesses(statement: Statement) -> Iterator[tuple[Access, bool]]:
    """What one statement reads and writes, in order, as (access, whether it writes)."""
    for node in (*_operands_under(statement, []), statement):
        if names := FIELDS[type(node)].reads:
            for access in children(node, names):
                yield access, False
    if names := FIELDS[type(statement)].writes:
        for access in children(statement, names):
            yield access, True


def written_buffers(block: Block) -> set[Buffer]:
    """The buffers that the block writes."""
    return {a.buffer for s in statements(block) for a in children(s, FIELDS[type(s)].writes)}


def indices_of(statement: Statement) -> Iterator[Index]:
    """Every index that one statement computes, leaving out those of nested blocks."""
    addresses: list[Index] = []
    others: list[Index] = []
    for node in (*_operands_under(statement, []), statement):
        fields = FIELDS[type(node)]
        if fields.reads or fields.writes:
            for access in children(node, fields.reads + fields.writes):
                addresses += (access.offset, *access.mask)
        if fields.hints:
            others += [access.offset for access in children(node, fields.hints)]
        if fields.declared or fields.names:
            for name in children(node, fields.declared + fields.names):
                if isinstance(name, Var):
                    others.append(name.extent)
        if fields.indices or fields.masks:
            others += children(node, fields.indices + fields.masks)
    return iter(addresses + others)


def kernel_indices(kernel: Kernel) -> tuple[Index, ...]:
    """The distinct indices in a kernel's body. A compile asks several times, so they are kept."""
    if kernel not in _kernel_indices:
        found = (index for statement in statements(kernel.body) for index in indices_of(statement))
        _kernel_indices[kernel] = tuple(dict.fromkeys(found))
    return _kernel_indices[kernel]


def kernel_sizes(kernel: Kernel) -> tuple[Size, ...]:
    """The sizes that a launch must pass to the kernel, in order."""
    indices = (*(var.extent for var in kernel.groups), *kernel_indices(kernel))
    parts = (part for index in indices for part in subexpressions(index))
    return tuple(dict.fromkeys(part for part in parts if isinstance(part, Size)))


def takes_error_word(kernel: Kernel) -> bool:
    """Whether the kernel can fail the call or asks if it has, and so takes the error word."""
    users = CheckIndex | Assert | BindIndex | StopIfFailed
    return any(isinstance(s, users) for s in statements(kernel.body))


def failures_of(kernel: Kernel) -> tuple[Failure, ...]:
    asserts = (s for s in statements(kernel.body) if isinstance(s, Assert | BindIndex | CheckIndex))
    return tuple(dict.fromkeys(statement.failure for statement in asserts if statement.failure))


def map_expr(expr: Expr, function: Callable[[Expr], Expr]) -> Expr:
    """Rebuild an expression from its leaves up, passing each part through `function`."""
    if FIELDS[type(expr)].operands:
        expr = rebuild(expr, {"operands": lambda operand: map_expr(operand, function)})
    return function(expr)


def map_values(statement: Statement, function: Callable[[Expr], Expr]) -> Statement:
    """Pass each part of the expression that a statement holds through `function`, leaves first."""
    return rebuild(statement, {"operands": lambda operand: map_expr(operand, function)})


def map_accesses(statement: Statement, function: Callable[[Access], Access]) -> Statement:
    """Pass each access of one statement through `function`, leaving out those of nested blocks.

    The accesses of its loads come first, and then the one that it writes or prefetches.
    """
    functions = dict.fromkeys(_ACCESS_ROLES, function)
    return rebuild(map_values(statement, lambda expr: rebuild(expr, functions)), functions)


def map_statements(block: Block, function: Callable[[Statement], Sequence[Statement]]) -> Block:
    """Replace each statement by what `function` returns for it, inner blocks first."""
    functions = {"blocks": lambda inner: map_statements(inner, function)}
    result: list[Statement] = []
    for statement in block:
        has_blocks = FIELDS[type(statement)].blocks
        result += function(rebuild(statement, functions) if has_blocks else statement)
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
    declared = [name for s in statements(block) for name in children(s, FIELDS[type(s)].declared)]
    fresh = {name: Var(name.extent) for name in declared if isinstance(name, Var)}
    values = {**fresh, **values}
    temps = {name: Temp(name.dtype, name.lanes) for name in declared if isinstance(name, Temp)}
    names: dict[Any, Any] = {**fresh, **temps, **(buffers or {})}

    def place(access: Access) -> Access:
        indices = tuple(substitute(index, values) for index in access.indices)
        buffer = names.get(access.buffer, access.buffer)
        return Access(buffer, indices, simplify_mask(access.mask, values), access.lane)

    functions: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(_ACCESS_ROLES, place),
        **dict.fromkeys(("declared", "names"), lambda name: _renamed(name, names)),
        "indices": lambda index: substitute(index, values),
        "masks": lambda mask: simplify_mask(mask, values),
    }

    def copy_expr(expr: Expr) -> Expr:
        return temps.get(expr, expr) if isinstance(expr, Temp) else rebuild(expr, functions)

    def copy(original: Statement) -> Block:
        statement = rebuild(map_values(original, copy_expr), functions)
        if isinstance(statement, If):
            return branch(statement.condition, statement.body, statement.otherwise)
        return (statement,)

    return map_statements(block, copy)


def _renamed(name: Any, names: Mapping[Any, Any]) -> Any:
    if isinstance(name, tuple):  # such as a barrier's reason
        return tuple(_renamed(part, names) for part in name)
    return names.get(name, name)
