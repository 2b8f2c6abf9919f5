"""Why a call fails, and how a kernel says so through the error word.

The word is zero while all is well. An index that is out of range sets it to the length of its axis
plus one. A failed check, or an index that has a `Failure`, sets it to that one's negative `code`.
"""

import functools
import hashlib
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from treadle._errors import InputError, IRError, near_match

_EXCEPTIONS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        ArithmeticError,
        AssertionError,
        FloatingPointError,
        IndexError,
        LookupError,
        np.linalg.LinAlgError,
        OverflowError,
        RuntimeError,
        TypeError,
        ValueError,
        ZeroDivisionError,
    )
}


@attrs.frozen
class Failure:
    """What a failed check raises. `error` names a built-in exception, or NumPy's "LinAlgError"."""

    message: str
    error: str = "ValueError"

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.message, str):
            raise IRError(f"the message of a check must be a str, not {self.message!r}")
        if self.error not in _EXCEPTIONS:
            raise IRError(
                f"a check cannot raise {self.error}. {near_match(self.error, _EXCEPTIONS)}"
            )

    @property
    def code(self) -> int:
        """What a kernel writes to the error word. It is negative, and the same in every program."""
        text = f"{self.error}: {self.message}".encode(errors="surrogatepass")
        return -1 - (int.from_bytes(hashlib.sha256(text).digest()[:8]) >> 2)


class CheckError(InputError):
    """A check has failed. The error is also of the built-in type that its `failure` names."""

    failure: Failure

    def __reduce__(self) -> Any:
        return check_error, (self.failure,), vars(self)


def exception_name(kind: type[Exception]) -> str:
    """The name for a `Failure`. A class of the user's never passes for the built-in of its name."""
    name = getattr(kind, "__name__", "")
    return name if _EXCEPTIONS.get(name) is kind else repr(kind)


@functools.cache
def _error_class(name: str) -> type[CheckError]:
    if issubclass(CheckError, _EXCEPTIONS[name]):
        return CheckError
    return type("CheckError", (CheckError, _EXCEPTIONS[name]), {"__module__": __name__})


def check_error(failure: Failure) -> CheckError:
    """The error that a failed check raises. A host call may raise it too."""
    error = _error_class(failure.error)(failure.message)
    error.failure = failure
    return error


def index_error(extent: int) -> InputError:
    return InputError(f"an index is out of range for an axis of length {extent}")


def index_failure(place: str, extent: object) -> Failure | None:
    """How an index fails at a place in the user's program. Without one, the word has the length."""
    if not place:
        return None
    axis = f"an axis of length {extent}" if isinstance(extent, int) else "an axis"
    return Failure(f"{place}an index is out of range for {axis}", "IndexError")


def reported_error(word: int, failures: Iterable[Failure]) -> InputError:
    """The error for a word that is not zero. `failures` are those of the kernels that ran."""
    if word > 0:
        return index_error(word - 1)
    return check_error({failure.code: failure for failure in failures}[word])
