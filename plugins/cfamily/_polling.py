"""Decide which loops must poll, so that a long kernel can be stopped and a short one pays nothing.

A kernel counts its work in steps, one for each statement, and polls when it has done `POLL_STEPS`.
A loop that is sure to take fewer is counted in one go by whatever is around it.
"""

import math

from treadle.ir import Block, For, If, Statement, While, interval

POLL_STEPS = 1 << 18
"""The steps between two polls of a kernel: enough to hide a poll, and far under a second."""
_CHEAP_TRIP = 256  # steps. Counting each trip would show in a loop whose body has fewer.


class Steps:
    """Counts the steps of a kernel's statements. The C compiler may need fewer instructions."""

    def __init__(self) -> None:
        self._known: dict[Statement, float] = {}

    def _most(self, statement: Statement) -> float:
        """It is infinite if a size or the data decides it."""
        if statement not in self._known:
            steps = 1.0
            if isinstance(statement, For):
                trips = max(interval(statement.var.extent)[1], 1)
                steps += trips * (1 + sum(map(self._most, statement.body)))
            elif isinstance(statement, While):
                steps = math.inf
            elif isinstance(statement, If):
                steps += sum(map(self._most, statement.body + statement.otherwise))
            self._known[statement] = steps
        return self._known[statement]

    def is_long(self, statement: Statement) -> bool:
        return self._most(statement) > POLL_STEPS

    def outside_long_loops(self, block: Block) -> int:
        """The steps of one pass through a block, without those that its long loops count."""
        steps = 1
        for statement in block:
            if isinstance(statement, If):
                steps += self.outside_long_loops(statement.body + statement.otherwise)
            elif not self.is_long(statement):
                steps += math.ceil(self._most(statement))
        return steps

    def strip_length(self, loop: For) -> int | None:
        """How many trips of a long loop to count at a time, or None to count each by itself."""
        steps = 1 + sum(map(self._most, loop.body))
        return POLL_STEPS // int(steps) if steps < _CHEAP_TRIP else None
