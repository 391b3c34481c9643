"""Reading, converting and writing ONNX's protobuf."""
