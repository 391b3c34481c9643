"""Faster forms for images and signals that stay in ONNX's order of axes: batch, channels, and then space."""
