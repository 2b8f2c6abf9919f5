"""Let each pickler treat a decorated function as it would have treated the plain one.

The function's name leads to its compiled form, so `pickle` would refuse the original. To give just
the name would fail cloudpickle, which sends the code of a script's or a notebook's functions. So
the original rides on a courier: a function that has a name of its own, by which `pickle` finds it,
and whose attributes cloudpickle sends.
"""

import sys
from typing import Any


def named_like(function: Any) -> Any:
    """What the function's module holds under the function's name, if anything."""
    found: object = sys.modules.get(function.__module__)
    for part in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found


def courier(holder: Any, attribute: str, cargo: Any) -> Any:
    """The one that the holder, which is found by its name, keeps in that attribute."""

    def carrier() -> None:
        pass

    carrier.__module__ = holder.__module__
    carrier.__qualname__ = f"{holder.__qualname__}.{attribute}"
    vars(carrier)["cargo"] = cargo
    return vars(holder).setdefault(attribute, carrier)  # threads must agree on one


def holder_of(carrier: Any) -> Any:
    """Who keeps this very courier. No one does if it came with its code."""
    found: object = sys.modules.get(carrier.__module__)
    *path, attribute = carrier.__qualname__.split(".")
    for part in path:
        found = getattr(found, part, None)
    return found if getattr(found, attribute, None) is carrier else None
