"""Models and subgraphs in onnx's text format."""

import onnx.parser

graph = onnx.parser.parse_graph


def parse(text, opset=21, ir=10):
    """A model that imports the standard domain and the domain `my`."""
    return onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}, "my": 1]>\n{text}')


def function(text, opset=21):
    return f'\n<domain: "my", opset_import: ["": {opset}, "my": 1]>\n{text}'
