"""`Trainer(compile=True)`: groups of elementwise ops and their sums, as C kernels that onnxruntime loads."""
