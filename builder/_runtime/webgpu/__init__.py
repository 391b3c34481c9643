"""What a graph needs to be right on onnxruntime's WebGPU provider, and to stay on the device."""
