"""Find the loops and branches where the threads of a group may diverge."""

from treadle import IRError
from treadle.ir import (
    Apply,
    Assert,
    Assign,
    AtomicAdd,
    Barrier,
    BindIndex,
    CheckIndex,
    Expr,
    For,
    Holds,
    If,
    Index,
    IndexValue,
    Kernel,
    Let,
    Literal,
    Load,
    Mma,
    Permute,
    Prefetch,
    Shuffle,
    Space,
    Statement,
    Stop,
    StopIfFailed,
    Store,
    Temp,
    While,
    expressions,
    statements,
    variables,
)

# What this analysis and the insertion of barriers are right for. They refuse anything else.
_STATEMENTS = (
    *(Let, Assign, Store, For, While, If, Barrier, Prefetch, AtomicAdd),
    *(CheckIndex, Assert, BindIndex, StopIfFailed, Stop),
)
_EXPRESSIONS = Temp, Apply, Literal, Load, IndexValue, Holds, Permute, Shuffle, Mma


class Uniformity:
    """Finds the values that depend on a thread's number, through data or through control flow."""

    def __init__(self, kernel: Kernel) -> None:
        for statement in statements(kernel.body):
            for node in (statement, *expressions(statement)):
                if not isinstance(node, (_EXPRESSIONS, _STATEMENTS)):
                    raise IRError(f"the barrier pass has no rule for {type(node).__name__}")
        self._varying: set[object] = set(kernel.threads)
        count = 0
        while count < len(self._varying):  # an assignment reaches back to its loop's start
            count = len(self._varying)
            for statement in statements(kernel.body):
                match statement:
                    case (
                        Let(name, value)
                        | Assign(name, value)
                        | CheckIndex(name, value)
                        | BindIndex(name, value)
                    ):
                        if name not in self._varying and self._varies(value):
                            self._varying.add(name)
                    case _ if self.diverges(statement):
                        inner = statements([statement])
                        self._varying.update(s.temp for s in inner if isinstance(s, Assign))

    def diverges(self, statement: Statement) -> bool:
        """Whether it is a loop or a branch that threads may run differently."""
        if isinstance(statement, For):
            return bool(variables(statement.stop or 0) & self._varying)
        if isinstance(statement, While):
            return self._varies(statement.flag)
        return isinstance(statement, If) and self._varies(statement.condition)

    def _varies(self, value: Expr) -> bool:
        indices: list[Index] = []
        for expr in expressions(value):
            match expr:
                case Load(access) if access.buffer.space is not Space.PRIVATE:
                    indices += access.indices + access.mask
                case Holds(mask):
                    indices += mask
                case IndexValue(index):
                    indices.append(index)
                case _ if isinstance(expr, Load | Shuffle) or expr in self._varying:
                    return True
        return any(variables(index) & self._varying for index in indices)
