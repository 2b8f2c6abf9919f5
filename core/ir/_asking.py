"""Let a front end answer for `==`, `<` and `if` on indices and values, while a user's code runs.

To the compiler `a == b` asks whether two expressions are spelled alike. Someone who writes
`if thread == 0:` in a kernel means something else, and must not get that answer.
"""

import contextvars
from collections.abc import Callable
from typing import Any

referee = contextvars.ContextVar[Callable[[str, Any, Any], Any] | None]("referee", default=None)
"""The operator's method calls it directly, with the operator and its operands.

It gives an answer, raises, or gives None if the compiler itself is asking.
"""


def refereed(operator: str, otherwise: Any) -> Callable[..., Any]:
    """A special method that gives `otherwise` unless the referee has an answer."""

    def method(self: object, other: object = 0) -> Any:
        if (ask := referee.get()) and (answer := ask(operator, self, other)) is not None:
            return answer
        return otherwise

    return method
