"""The backend for `torch.compile`: an importer of ATen graphs, and its ops.

Only `_backend`, which torch loads through its own entry point, leads to an import of torch.
"""

from treadle.pipeline import Converter, Importer, hook
from treadle.plugins.torch import _part
from treadle.plugins.torch._ops import (
    _activations,
    _antialiasing,
    _arithmetic,
    _attention,
    _bags,
    _borders,
    _complex,
    _control,
    _convolution,
    _counting,
    _distances,
    _foreach,
    _fourier,
    _indexing,
    _losses,
    _network,
    _polynomials,
    _pooling,
    _recurrent,
    _reductions,
    _sampling,
    _searching,
    _selection,
    _shapes,
    _sorting,
    _special,
    _uneven_pools,
    _writes,
)
from treadle.plugins.torch._ops._linalg import _reflections, _solving, _spectra

TREADLE_API = 1


@hook
def treadle_importers() -> list[Importer]:
    return [_part.PartImporter()]


@hook
def treadle_converters() -> list[Converter]:
    modules = [_activations, _antialiasing, _arithmetic, _attention, _bags, _borders, _complex]
    modules += [_control, _convolution, _counting, _distances, _foreach, _fourier, _indexing]
    modules += [_losses, _network, _polynomials, _pooling, _recurrent, _reductions, _reflections]
    modules += [_sampling, _searching, _selection, _shapes, _solving, _sorting, _special, _spectra]
    modules += [_uneven_pools, _writes]
    return [Converter("torch", *entry) for m in modules for entry in m.converts.table.items()]
