"""ONNX: `reader` takes a file in, `writer` writes one, and `runner` runs one on ONNX Runtime."""
