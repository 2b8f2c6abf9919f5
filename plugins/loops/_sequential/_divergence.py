"""Find what differs between the trips of a loop, when they run side by side in lanes."""

from treadle.ir import (
    Assign,
    Block,
    Expr,
    For,
    Holds,
    If,
    Index,
    IndexValue,
    Let,
    Load,
    Statement,
    Temp,
    While,
    expressions,
    statements,
    variables,
)


class Divergence:
    """A variable varies if its value does, or if only some lanes take an assignment to it."""

    def __init__(self, loop: For) -> None:
        self._counter = loop.var
        self.temps: set[Temp] = set()
        """The variables that vary."""
        self.assigned = {one.temp for one in statements(loop.body) if isinstance(one, Assign)}
        self._depth: dict[Temp, int] = {}
        self._around: dict[Let | Assign, tuple[Statement, ...]] = {}
        self._last_read: dict[Expr, int] = {}
        self._ends: dict[Statement, int] = {}
        self._position = 0
        self._survey(loop.body, ())
        count = -1
        while count < len(self.temps):  # an assignment reaches back to its loop's start
            count = len(self.temps)
            for one in self._around:
                if one.temp not in self.temps and (self.varies(one.value) or self.blending(one)):
                    self.temps.add(one.temp)

    def _survey(self, block: Block, around: tuple[Statement, ...]) -> None:
        for statement in block:
            self._position += 1
            self._last_read.update(dict.fromkeys(expressions(statement), self._position))
            if isinstance(statement, Let):
                self._depth[statement.temp] = len(around)
            if isinstance(statement, Let | Assign):
                self._around[statement] = around
            elif isinstance(statement, For | While | If):
                otherwise = statement.otherwise if isinstance(statement, If) else ()
                self._survey(statement.body + otherwise, (*around, statement))
                self._ends[statement] = self._position

    def moves(self, *indices: Index) -> bool:
        return any(self._counter in variables(index) for index in indices)

    def varies(self, value: Expr) -> bool:
        return any(map(self._varies_itself, expressions(value)))

    def _varies_itself(self, expr: Expr) -> bool:
        match expr:
            case Load(access):
                return self.moves(*access.indices, *access.mask)
            case IndexValue(index):
                return self.moves(index)
            case Holds(mask):
                return self.moves(*mask)
        return expr in self.temps

    def blending(self, assignment: Let | Assign) -> list[Statement]:
        """The diverging loops and branches outside which the variable's old value is still needed.

        A lane that has left a loop may go on computing there, if nothing reads that afterwards.
        """
        between = self._around[assignment][self._depth[assignment.temp] :]
        last_read = self._last_read.get(assignment.temp, 0)
        if between and isinstance(between[0], While) and last_read <= self._ends[between[0]]:
            between = between[1:]
        return [
            one
            for one in between
            if (isinstance(one, While) and self.varies(one.flag))
            or (isinstance(one, If) and self.varies(one.condition))
        ]
