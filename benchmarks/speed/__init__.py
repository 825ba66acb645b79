"""The CPU delegate against LiteRT, ONNX Runtime and OpenVINO. `__main__.py` is the command."""
