"""Forms that an export takes so that OpenVINO, tract and onnx.reference compute it right."""
