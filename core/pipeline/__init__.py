"""The plugin interface: hooks, and the base classes of what plugins offer."""

from treadle._errors import near_match
from treadle.ir._text._vocabulary import LOADERS as _LOADERS
from treadle.pipeline._extensions import (
    Candidate,
    Choice,
    Context,
    GraphPass,
    Hasher,
    KernelPass,
    PlanPass,
    Scheduler,
)
from treadle.pipeline._hooks import hook
from treadle.pipeline._importing import (
    Converter,
    ImportedModel,
    Importer,
    ModelInputs,
    TensorInfo,
    weight_input,
)
from treadle.pipeline._planning._lowering import decompose_unaccepted
from treadle.pipeline._registry import converters, digest
from treadle.pipeline._registry import registry as _registry_of_plugins

_LOADERS.append(_registry_of_plugins)  # IR text may name the op of a plugin that is not yet loaded

__all__ = [
    "Candidate",
    "Choice",
    "Context",
    "Converter",
    "GraphPass",
    "Hasher",
    "ImportedModel",
    "Importer",
    "KernelPass",
    "ModelInputs",
    "PlanPass",
    "Scheduler",
    "TensorInfo",
    "converters",
    "decompose_unaccepted",
    "digest",
    "hook",
    "near_match",
    "weight_input",
]
