"""onnx's own inference, for the ops whose checks give no shapes."""

import re

import onnx
from onnx import checker, helper, numpy_helper, shape_inference

from verify._schemas import attribute_to_proto, ir_version
from verify._site import Site
from verify._sizes import Symbolic
from verify._types import Type, type_from_proto, type_to_proto


def infer(site: Site) -> list[Type | None]:
    # Sizes travel through onnx under names of ours, and come back as themselves.
    symbols: dict[Symbolic, str] = {}
    names = ["" if type_ is None else f"<input {index}>" for index, type_ in enumerate(site.inputs)]
    given = {name: type_ for name, type_ in zip(names, site.inputs, strict=True) if type_}
    types = {
        name: type_to_proto(type_, lambda size: symbols.setdefault(size, f"<size {len(symbols)}>"))
        for name, type_ in given.items()
    }
    data = {
        name: numpy_helper.from_array(array, name)
        for name, type_ in given.items()
        if (array := type_.array) is not None
    }
    node = helper.make_node(site.op, names, [f"<output {index}>" for index in range(site.outputs)])
    stated = {"onesided": 1} if site.op == "STFT" else {}  # onnx 1.23 infers as if that default were 0
    node.attribute.extend(attribute_to_proto(site.schema, *item) for item in {**stated, **site.attrs}.items())
    try:
        found = _infer_node(site, node, types, data)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError) as error:
        reason = re.sub(r"\[\w+Error\] |==> Context.*", "", " ".join(str(error).split())).rstrip(". ")
        site.fail("op.inference", f"{reason}.", f"Change what does not fit among: {describe(site)}.")
    sizes = {name: size for size, name in symbols.items()}
    return [type_from_proto(found[name], sizes, inferred=True) if name in found else None for name in node.output]


def describe(site: Site) -> str:
    inputs = [
        f"{site.name(index)}={list(type_.numbers)!s:.60}" if type_.numbers else f"{site.name(index)} {type_}"
        for index, type_ in enumerate(site.inputs[:8])
        if type_
    ]
    attrs = [
        f"{name}={list(value) if isinstance(value, tuple) else value!r:.60}"
        for name, value in site.attrs.items()
        if isinstance(value, int | float | str | tuple)
    ]
    return ", ".join(inputs + attrs) or "its attributes"


def _infer_node(
    site: Site, node: onnx.NodeProto, types: dict[str, onnx.TypeProto], data: dict[str, onnx.TensorProto]
) -> dict[str, onnx.TypeProto]:
    opsets, ir = [helper.make_opsetid("", site.opset)], ir_version(site.opset)
    source = site.schema.source
    if source.has_type_and_shape_inference_function:
        return shape_inference.infer_node_outputs(source, node, types, data, None, opsets, ir)
    # Only inference on a whole model looks into an op's function body.
    inputs = [helper.make_value_info(name, type_) for name, type_ in types.items()]
    graph = helper.make_graph([node], "node", inputs, [], list(data.values()))
    model = shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=ir))
    return {info.name: info.type for info in model.graph.value_info}
