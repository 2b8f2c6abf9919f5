"""What a compiled program can find out only when it runs, such as a division by zero.

By then Python's moment to raise the error, and to enter a handler, has passed. So the program
checks that the call takes the path that was traced. If it does not, the call has changed nothing,
and it is traced again as an *exact* trace, in which Python and NumPy work on the real numbers.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from treadle import InputError, ops
from treadle.ir import Array, Check, CheckError, Constant, Gather, Graph, Scatter, Value
from treadle.plugins.numpy._introspection._frames import current_place, is_handled
from treadle.plugins.numpy._tracer._deferred import Deferred

_SEEN_LATE = (
    "Compiled code finds that out too late for Python to go on from that line. Test for the case"
    " with np.where, or do this step outside the function."
)
COMPLEX_EIGENVALUES = "the eigenvalues are complex this time"


class HostCheckError(InputError):
    """Python's arithmetic on a float argument has failed where a handler was waiting."""


class Restart(BaseException):
    """Stops a trace that has had no side effect yet, so that an exact trace can take its place."""


def is_late(error: InputError) -> bool:
    """Whether an exact trace would give Python's answer for the call that failed so."""
    return isinstance(error, HostCheckError) or (
        isinstance(error, CheckError) and error.failure.message.endswith(_SEEN_LATE)
    )


def cause_of(error: InputError) -> str:
    return str(error).removesuffix(f". {_SEEN_LATE}")


def _message(problem: str, place: str | None = None) -> str:
    return f"{place or current_place()}{problem}. {_SEEN_LATE}"


def late_message(problem: str, place: str | None = None) -> str:
    """The message of a check, made elsewhere, after whose failure an exact trace takes over."""
    return _message(problem, place)


@attrs.frozen(eq=False)
class Operation:
    """One of the user's operations, with copies of its arrays as they were at the time."""

    name: str
    operands: list[Any]
    result: Any
    enabled: frozenset[str]
    mask: Any
    """Where NumPy computes the result, or None if it does so everywhere."""
    place: str

    @property
    def gives_floats(self) -> bool:
        return self.result.dtype.kind not in "biu"


@attrs.define
class RunTimeChecks:
    """The checks of one trace. A graph drops what no output needs, but Python would still fail."""

    token: dict[str, Value] = attrs.Factory(lambda: {"chain": ops.constant(True)})
    """Its one item passes through every check that is made in its own right. Regions carry it."""
    raised: dict[str, tuple[Exception, str]] = attrs.Factory(dict)
    """By the message of a check, the exception of the `raise` that it stands for, and its place."""
    _counts_only_where: Value | None = None
    _results: list[Value] = attrs.Factory(list)
    _on_host: list[Callable[[Any], Any]] = attrs.Factory(list)
    caught: list[Value] = attrs.Factory(list)
    """The values that were computed where an `except` was waiting, until their checks are added."""
    has_handlers: bool = False
    """Whether there were any, so that any failure of the program calls for an exact trace."""

    def require(
        self,
        holds: Value,
        problem: str,
        error: type[Exception] = ValueError,
        place: str | None = None,
    ) -> None:
        """Check a condition in every call, whatever the results need."""
        self._add(self._counted(holds), _message(problem, place), error)

    def require_or_raise(self, holds: Value, error: Exception, place: str) -> None:
        self.raised[message := f"{place}{type(error).__name__}: {error}"] = error, place
        self._add(holds, message, ValueError)

    def _add(self, holds: Value, message: str, error: type[Exception]) -> None:
        self.token["chain"] = ops.check(self.token["chain"], holds, message, error=error)

    @property
    def _chain(self) -> list[Value]:
        chain = self.token["chain"]
        return [] if isinstance(chain.node, Constant) else [chain]

    @contextlib.contextmanager
    def only_where(self, condition: Value) -> Iterator[None]:
        """The checks inside cannot fail unless the condition holds."""
        outer = self._counts_only_where
        self._counts_only_where = ops.bitwise_and(outer, condition) if outer else condition
        try:
            yield
        finally:
            self._counts_only_where = outer

    def _counted(self, holds: Value) -> Value:
        where = self._counts_only_where
        return holds if where is None else ops.bitwise_or(holds, ops.equal(where, False))

    def checked(
        self, value: Value, holds: Value, problem: str, error: type[Exception] = ValueError
    ) -> Value:
        """The value, which is right only if a condition holds."""
        if is_handled():
            self.require(holds, problem, error)
            return value
        value = ops.check(value, self._counted(holds), _message(problem), error=error)
        self._results.append(value)
        return value

    def limited(self, value: Value, holds: Value, problem: str) -> Value:
        """As `checked`, for a limit that Python does not have. An unused value may pass it."""
        return ops.check(value, self._counted(holds), _message(problem))

    def keep(self, value: Value, *, is_caught: bool) -> None:
        """Let the indices and checks behind a value fail the call, even if nothing uses it."""
        self._results.append(value)
        if is_caught:
            self.caught.append(value)
            self.has_handlers = True

    def require_on_host(self, compute: Callable[[Any], Any]) -> None:
        """Check before each run that some Python arithmetic raises nothing."""
        self._on_host.append(compute)

    def verify(self, evaluate: Callable[[Value], object], known: Any) -> None:
        """Make the checks that handlers wait for, while the trace can still start again."""
        try:
            if fetch := self.host_check():
                fetch(known)
            for chain in self._chain:
                evaluate(chain)
        except InputError as error:
            if is_late(error) or self.has_handlers:
                raise Restart(cause_of(error)) from None

    def outputs(self, results: Sequence[Value]) -> list[Value]:
        """What the graph must compute beside the function's results."""
        chain = self._chain
        if not self._results:
            return chain
        needed = set(Graph((), (*results, *chain)).nodes)
        unused = [node for node in Graph((), tuple(self._results)).nodes if node not in needed]
        return chain + [n.output() for n in unused if isinstance(n, Check | Gather | Scatter)]

    def host_check(self) -> Callable[[Any], Array] | None:
        """The checks on the host, as a hidden input, since a call fetches those before it runs."""
        steps, passed = self._on_host, np.array(True)
        compute_all = Deferred(lambda *_: passed, steps)

        def fetch(known: Any) -> Any:
            try:
                return compute_all(known)
            except (ArithmeticError, ValueError) as error:
                problem = f"Python's arithmetic on a float fails with {error!r}"
                raise HostCheckError(f"{problem}. {_SEEN_LATE}") from None

        return fetch if steps else None
