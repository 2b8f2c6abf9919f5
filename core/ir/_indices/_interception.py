"""Let a front end answer for `==`, `<`, `if` and `hash` on indices and values, in a user's code.

To the compiler `a == b` asks whether two expressions are spelled alike. Someone who writes
`if thread == 0:` in a kernel means something else, and must not get that answer.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

interceptor = contextvars.ContextVar[Callable[[str, Any, Any], Any] | None](
    "interceptor", default=None
)
"""The operator's method calls it directly, with the operator and its operands.

It gives an answer, raises, or gives None if the compiler itself is asking.
"""


@contextlib.contextmanager
def intercept_comparisons(answer: Callable[[str, Any, Any], Any]) -> Iterator[None]:
    """In the `with` block, `answer(operator, left, right)` decides Python's tests on IR objects.

    The operator is a comparison such as "<", or "bool" or "hash". An answer of None keeps the usual
    meaning. For "below", a true answer asks for a mask whose use in an `if` is intercepted too.
    """
    token = interceptor.set(answer)
    try:
        yield
    finally:
        interceptor.reset(token)


def interceptable(operator: str, otherwise: Any) -> Callable[..., Any]:
    """A special method that gives `otherwise` unless the interceptor has an answer."""

    def method(self: object, other: object = 0) -> Any:
        if (ask := interceptor.get()) and (answer := ask(operator, self, other)) is not None:
            return answer
        return otherwise

    return method


def with_intercepted_hash(cls: type[T]) -> type[T]:
    """Intercept `hash` too: a set or a dict that finds no equal hash never asks `==`."""
    plain, current = cls.__hash__, interceptor.get

    def method(self: T) -> int:
        if (ask := current()) and (answer := ask("hash", self, None)) is not None:
            return int(answer)
        return plain(self)

    cls.__hash__ = method  # type: ignore[method-assign, assignment]
    return cls


def framed(function: F) -> F:
    """A cache compares its keys with no frame of its own, so its caller would seem to be asking."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    return call  # type: ignore[return-value]
