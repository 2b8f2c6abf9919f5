"""Control flow, and the sequences and optionals that pass through it."""

from treadle.plugins.onnx._flow import _control, _sequences

FLOW_CONVERTERS = {**_control.CONVERTERS, **_sequences.CONVERTERS}
