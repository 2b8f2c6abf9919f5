"""A converter for each ONNX op."""
