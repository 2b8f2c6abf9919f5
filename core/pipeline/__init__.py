"""The plugin interface: hooks, and the base classes of what plugins offer."""

import typing as _typing

from treadle import _exports
from treadle._errors import near_match as near_match
from treadle.ir._graphs._overwriting import overwritten as overwritten
from treadle.ir._text._vocabulary import LOADERS as _LOADERS
from treadle.pipeline._extensions import Candidate as Candidate
from treadle.pipeline._extensions import Choice as Choice
from treadle.pipeline._extensions import Context as Context
from treadle.pipeline._extensions import GraphPass as GraphPass
from treadle.pipeline._extensions import Hasher as Hasher
from treadle.pipeline._extensions import KernelPass as KernelPass
from treadle.pipeline._extensions import PlanPass as PlanPass
from treadle.pipeline._extensions import Scheduler as Scheduler
from treadle.pipeline._hooks import hook as hook
from treadle.pipeline._importing import ContainerInfo as ContainerInfo
from treadle.pipeline._importing import Converter as Converter
from treadle.pipeline._importing import ImportedModel as ImportedModel
from treadle.pipeline._importing import Importer as Importer
from treadle.pipeline._importing import ModelInputs as ModelInputs
from treadle.pipeline._importing import TensorInfo as TensorInfo
from treadle.pipeline._importing import is_narrow as is_narrow
from treadle.pipeline._importing import weight_input as weight_input
from treadle.pipeline._planning._lowering import decompose_unaccepted as decompose_unaccepted
from treadle.pipeline._planning._order import readers_first as readers_first
from treadle.pipeline._races._checker import is_race_free as is_race_free
from treadle.pipeline._registry import converters as converters
from treadle.pipeline._registry import digest as digest
from treadle.pipeline._registry import registry as _registry_of_plugins

_LOADERS.append(_registry_of_plugins)  # IR text may name the op of a plugin that is not yet loaded

if not _typing.TYPE_CHECKING:
    __all__ = _exports.public_names(globals())
