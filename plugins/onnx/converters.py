"""The type of a converter's argument, for the annotations of a plugin."""

from treadle.plugins.onnx._node import OnnxNode

__all__ = ["OnnxNode"]
