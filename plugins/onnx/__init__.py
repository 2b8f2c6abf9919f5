"""The ONNX importer and its ops."""

from treadle.pipeline import Converter, Importer, hook
from treadle.plugins.onnx import _arithmetic, _convolution, _network, _shapes
from treadle.plugins.onnx._importer import OnnxImporter

TREADLE_API = 1


@hook
def treadle_importers() -> list[Importer]:
    return [OnnxImporter()]


@hook
def treadle_converters() -> list[Converter]:
    table = _arithmetic.CONVERTERS | _network.CONVERTERS | _shapes.CONVERTERS
    table |= _convolution.CONVERTERS
    return [Converter("onnx", op, function) for op, function in table.items()]
