"""Read an ONNX file into plain data."""
