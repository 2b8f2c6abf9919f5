"""Tell which floating-point errors matter, by NumPy's settings and the warning filters."""

import contextvars
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.plugins.numpy._tracer._guard import Guard


def _error_settings() -> contextvars.ContextVar[Any]:
    """The variable in which NumPy keeps them. To read it is far quicker than `np.geterr`."""
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")  # that variable is now the only one in the context
    (variable,) = context
    return variable


_SETTINGS = _error_settings()


def _warning_actions() -> Iterator[str]:
    """What the filters may do with one of NumPy's warnings, depending on its text and place."""
    for action, message, category, module, line in warnings.filters:
        if issubclass(RuntimeWarning, category):
            yield action
            if not (message or module or line):
                return
    yield "default"


def enabled_errors(records_warnings: bool = False) -> frozenset[str]:
    """The kinds of error, such as "over", that would now do more than print a warning."""
    actions = set(_warning_actions())
    warnings_matter = "error" in actions or (records_warnings and actions != {"ignore"})
    harmless = ("ignore",) if warnings_matter else ("ignore", "warn")
    return frozenset(kind for kind, mode in np.geterr().items() if mode not in harmless)


def guard_error_settings(guard: Guard) -> None:
    """The caller's settings hold inside the function too."""

    def settings() -> object:
        return np.geterr(), enabled_errors(), "error" in _warning_actions()

    read, filters = guard.constant(_SETTINGS.get), f"{guard.constant(warnings)}.filters"
    guard.require(
        f"{read}() is {guard.constant(_SETTINGS.get())}"
        f" and {filters} == {guard.constant(list(warnings.filters))}"
        f" or {guard.constant(settings)}() == {guard.constant(settings())}"
    )
