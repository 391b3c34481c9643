"""One case of a node, as a call of the builder and as a model."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from builder import Builder
from builder._ir.literals import lift_inputs
from verify._schemas import find_schema, ir_version


def operands(b, inputs):
    return [b.input(f"x{i}", "float32", x) if isinstance(x, tuple) else x for i, x in enumerate(inputs)]


def attribute(schema, name, value):
    """The attribute as an exporter would write it: of the schema's type, where the value can have that."""
    kind = schema.attributes[name].kind if schema and name in schema.attributes else None
    if isinstance(value, np.ndarray | np.generic) and kind == "TENSOR":
        value = numpy_helper.from_array(np.asarray(value))
    elif kind in ("FLOAT", "FLOATS") and not isinstance(value, str):
        value = np.asarray(value, float).tolist()
    empty = isinstance(value, list | tuple) and not value
    return helper.make_attribute(name, value, attr_type=getattr(onnx.AttributeProto, kind) if empty else None)


def emit(op, opset, inputs, attrs, outputs=1):
    b = Builder(opset=opset)
    return b.emit(op, operands(b, inputs), attrs, outputs)[0]


def as_model(op, opset, inputs, attrs, outputs):
    """The node in a model of its own. The builder only gives the literals their dtypes."""
    b, schema = Builder(opset=opset), find_schema(op, opset)
    values = lift_inputs(b._graph, schema, operands(b, inputs))
    names = ["" if value is None else f"x{index}" for index, value in enumerate(values)]
    node = helper.make_node(op, names, [f"y{index}" for index in range(outputs)], name="node")
    node.attribute.extend(attribute(schema, name, value) for name, value in attrs.items() if value is not None)
    whole = helper.make_graph([node], "case", [], map(helper.make_empty_tensor_value_info, node.output))
    for name, given, value in zip(names, inputs, values, strict=False):
        if isinstance(given, tuple):
            whole.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, given))
        elif value is not None:
            whole.initializer.append(numpy_helper.from_array(value._array, name))
    return helper.make_model(whole, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version(opset))
