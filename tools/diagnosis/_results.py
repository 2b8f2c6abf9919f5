"""What a trial can find: a fault, or the error of a step that is approximate by design."""

import attrs


@attrs.frozen
class Fault:
    """What went wrong. A wrong result has no culprit until one is looked for."""

    culprit: str | None
    message: str
    in_graph_passes: bool = False


@attrs.frozen
class Approximation:
    """An approximate step that changed the program, and the relative L2 error that it added."""

    name: str
    step: str
    """The step as messages name it, with its kind and its distribution."""
    error: float
    includes_backend: bool = False
    """Whether its kernels were too large to interpret, and so were built for the device."""
