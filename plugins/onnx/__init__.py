"""The ONNX importer and its ops."""

from treadle.pipeline import Converter, Importer, hook
from treadle.plugins.onnx import _importer
from treadle.plugins.onnx._ops import (
    _activations,
    _arithmetic,
    _attention,
    _convolution,
    _fourier,
    _indexing,
    _network,
    _quantised,
    _random,
    _recurrent,
    _reductions,
    _resize,
    _roi_align,
    _sampling,
    _selection,
    _shapes,
    _slices,
)

TREADLE_API = 1


@hook
def treadle_importers() -> list[Importer]:
    return [_importer.OnnxImporter()]


@hook
def treadle_converters() -> list[Converter]:
    table = {
        **_activations.CONVERTERS,
        **_arithmetic.CONVERTERS,
        **_attention.CONVERTERS,
        **_convolution.CONVERTERS,
        **_fourier.CONVERTERS,
        **_indexing.CONVERTERS,
        **_network.CONVERTERS,
        **_quantised.CONVERTERS,
        **_random.CONVERTERS,
        **_recurrent.CONVERTERS,
        **_reductions.CONVERTERS,
        **_resize.CONVERTERS,
        **_roi_align.CONVERTERS,
        **_sampling.CONVERTERS,
        **_selection.CONVERTERS,
        **_shapes.CONVERTERS,
        **_slices.CONVERTERS,
    }
    return [Converter("onnx", op, function) for op, function in table.items()]
