"""NumPy's operations, in ONNX ops."""
