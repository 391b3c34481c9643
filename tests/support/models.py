"""Models written in ONNX's text syntax."""

import onnx


def model_from(text, opset=21, **initializers):
    header = f'<ir_version: 10, opset_import: ["" : {opset}'
    header += "".join(f', "{domain}" : 1' for domain in ("my", "com.microsoft") if f" {domain}." in text)
    model = onnx.parser.parse_model(f"{header}]>\n{text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    return model
