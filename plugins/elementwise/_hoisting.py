"""Load and check an index once for its row, where a gather would do it for every element.

A C compiler cannot move the check, since a failure stores to the error word.
"""

import attrs

from treadle.ir import (
    Block,
    CheckIndex,
    For,
    Holds,
    If,
    Let,
    Statement,
    expressions,
    indices_of,
    map_statements,
    variables,
)


def hoist_invariants(block: Block) -> Block:
    """The block must not read what it writes elsewhere, and its guards must only end its axes."""
    return map_statements(block, _hoisted)


def _hoisted(nest: Statement) -> Block:
    varying: set[object]
    match nest:
        case For(var):
            varying = {var}
        case If(Holds(mask), _, ()):
            varying = {var for condition in mask for var in variables(condition)}
        case _:
            return (nest,)
    before, inside = list[Statement](), list[Statement]()
    for statement in nest.body:
        if isinstance(statement, Let | CheckIndex):
            used = {var for index in indices_of(statement) for var in variables(index)}
            if varying.isdisjoint(used) and varying.isdisjoint(expressions(statement)):
                before.append(statement)
                continue
            varying.add(statement.temp if isinstance(statement, Let) else statement.var)
        inside.append(statement)
    return (*before, attrs.evolve(nest, body=tuple(inside)))
