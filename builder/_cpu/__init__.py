"""Faster forms of a training step on onnxruntime's CPU provider."""
