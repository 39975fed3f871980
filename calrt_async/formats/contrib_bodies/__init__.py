"""ONNX Runtime's own operators in ONNX's text syntax, by family. `onnx_contrib.py` parses them."""
