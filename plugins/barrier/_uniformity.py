"""Find the loops and branches where the threads of a group may part ways."""

from treadle.ir import (
    Assign,
    CheckIndex,
    Expr,
    For,
    Holds,
    If,
    Index,
    IndexValue,
    Kernel,
    Let,
    Load,
    Shuffle,
    Space,
    Statement,
    expressions,
    statements,
    variables,
)


class Uniformity:
    """What may differ between threads: all that follows from their numbers, by data or control."""

    def __init__(self, kernel: Kernel) -> None:
        self._varying: set[object] = set(kernel.threads)
        count = 0
        while count < len(self._varying):  # an assignment reaches back to its loop's start
            count = len(self._varying)
            for statement in statements(kernel.body):
                match statement:
                    case Let(name, value) | Assign(name, value) | CheckIndex(name, value):
                        if name not in self._varying and self._varies(value):
                            self._varying.add(name)
                    case _ if self.parts(statement):
                        inner = statements([statement])
                        self._varying.update(s.temp for s in inner if isinstance(s, Assign))

    def parts(self, statement: Statement) -> bool:
        """Whether it is a loop or a branch that threads may run differently."""
        if isinstance(statement, For):
            return bool(variables(statement.stop or 0) & self._varying)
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
