"""Functions from one model to another."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from attrs import evolve

from builder._autodiff.grad import gradients
from builder._ir.array import shapes
from builder._ir.array.core import op
from builder._ir.declared import InputShapes
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._models.export import checked_model
from builder._models.importing.model import import_model
from builder._models.input_shapes import import_with_shapes
from builder._models.standard import standard_form
from builder._onnx.writer import Store, embed
from builder._util.arguments import check_opset
from builder._util.errors import BuildError, ConversionError
from verify._exports import NEWEST_OPSET, ModelOrPath, is_float, suggestion, unknowns

Names = Iterable[str] | str


def vjp(model: ModelOrPath, wrt: Names, of: Names) -> onnx.ModelProto:
    """Adds the backward pass (the vector-Jacobian product) to a model.

    Args:
        model: A `ModelProto`, or the path of a model file.
        wrt: The names of the inputs and initializers to differentiate with respect to.
        of: The names of the outputs to differentiate.

    Returns:
        A new model with an extra input `grad_<y>` for each `y` in `of`, and an extra output `grad_<x>` for each `x`
        in `wrt`. It keeps the model's opset unless a gradient needs a later one.

    Raises:
        BuildError: A name is unknown, or is not that of a float tensor.
        MissingGradientError: A node between `wrt` and `of` has no gradient.

    Example:
        >>> b = Builder()
        >>> model = b.to_onnx({"y": b.input("x", "float32", ["N"]).tanh()})
        >>> [output.name for output in vjp(model, wrt="x", of="y").graph.output]
        ['y', 'grad_x']
    """
    return differentiate(model, wrt, of, embed)


def convert(model: ModelOrPath, opset: int | None = None, *, standard: bool = False) -> onnx.ModelProto:
    """Converts a model to an older or a newer opset, or to standard ops.

    Args:
        model: A `ModelProto`, or the path of a model file.
        opset: The opset to convert to. With `standard` it may be left out: the model then keeps its own, unless a
            standard form needs a later one.
        standard: Whether to replace onnxruntime's own ops and those of ai.onnx.ml by standard ones.

    Returns:
        A new model with the same inputs, outputs and results.

    Raises:
        ConversionError: Some nodes have no exact form at that opset, or no standard form. The message lists them.

    Example:
        >>> b = Builder()
        >>> model = b.to_onnx({"y": b.input("x", "float32", ["N"]).gelu()})
        >>> "Erf" in [node.op_type for node in convert(model, 11).graph.node]
        True
    """
    return converted(model, opset, standard, embed)


def simplify(model: ModelOrPath, input_shapes: InputShapes | None = None) -> onnx.ModelProto:
    """Removes the nodes that do nothing, folds small constants and merges common subexpressions.

    Args:
        model: A `ModelProto`, or the path of a model file.
        input_shapes: Sizes to fix, such as `{"x": [1, 3, None, None]}`. What follows from them is folded too.

    Returns:
        A new model with the same inputs, outputs and results.

    Raises:
        verify.ModelFileError: The file cannot be read.
        verify.VerifyError: The model is invalid, or one of its nodes does not fit these sizes.
        BuildError: A shape does not fit its input.

    Example:
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 10, opset_import: ["" : 21]> g (float[2] x) => (float[2] y) {t = Identity(x) y = Relu(t)}'
        ... )
        >>> [node.op_type for node in simplify(model).graph.node]
        ['Relu']
    """
    return rewrite_at(model, None, embed, input_shapes)


def rewrite_at(
    model: ModelOrPath, opset: int | None, store: Store, input_shapes: InputShapes | None = None
) -> onnx.ModelProto:
    """Imports a model and exports it again, which simplifies it. None keeps its opset."""
    graph = import_model(model)[0] if input_shapes is None else import_with_shapes(model, input_shapes)
    return _write(graph, graph.metadata.outputs, opset, store)


def converted(model: ModelOrPath, opset: int | None, standard: bool, store: Store) -> onnx.ModelProto:
    """Implements `convert`."""
    if opset is None and not standard:
        raise BuildError("There is nothing to convert to. Give an opset, or ask for standard ops.")
    opset = None if opset is None else check_opset(opset)
    graph, _ = import_model(model)
    if standard:
        graph.metadata.outputs = standard_form(graph, graph.metadata.outputs)
    outputs = graph.metadata.outputs
    return _write(graph, outputs, opset, store) if opset else _write_at_first_opset(graph, outputs, store)


def differentiate(model: ModelOrPath, wrt: Names | None, of: Names | None, store: Store) -> onnx.ModelProto:
    """Implements `vjp`. None stands for all the float inputs and weights, or for all the float outputs."""
    wrt = None if wrt is None else _listed(wrt)
    graph, values = import_model(model, chosen=wrt or ())
    sources = {name: x for name, x in values.items() if x._kind in ("input", "param")}
    wrt, of = _floats(sources) if wrt is None else wrt, _floats(graph.metadata.outputs) if of is None else _listed(of)
    xs, ys = _look_up(wrt, sources, "input or initializer"), _look_up(of, values, "output")
    for name in (*wrt, *of):
        if f"grad_{name}" in values or (name in wrt and name in of):
            raise BuildError(f"The name 'grad_{name}' would stand for two values. Rename one in the model.")
    seeds = [(y, _cotangent(graph, name, y)) for name, y in zip(of, ys, strict=True)]
    for name, y in graph.metadata.outputs.items():
        if y.shape is None and y._node and not y._type.containers and is_float(y.dtype):
            # Its declared rank may not always hold, so that goes to a copy, which no gradient reads.
            graph.metadata.outputs[name] = op("Expand", y, np.zeros(0, np.int64))
    outputs = graph.metadata.outputs | {
        f"grad_{name}": g for name, g in zip(wrt, gradients(graph, seeds, xs), strict=True)
    }
    return _write_at_first_opset(graph, outputs, store)


def _write_at_first_opset(graph: Graph, outputs: Mapping[str, Value], store: Store) -> onnx.ModelProto:
    """Exports at the graph's opset, or else at the first later one that works."""
    opset = graph.opset
    while True:
        try:
            return _write(graph, outputs, opset, store)
        except ConversionError as error:
            later = error._works_at or opset + 1
            if not opset < later <= NEWEST_OPSET:
                raise
            opset = later


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _floats(values: Mapping[str, Value]) -> list[str]:
    return [name for name, value in values.items() if is_float(value.dtype)]


def _look_up(names: list[str], values: Mapping[str, Value], what: str) -> list[Value]:
    if not names:
        raise BuildError(f"Name at least one {what}.")
    for name in names:
        if name not in values:
            hint = suggestion(str(name), values) or f"Choose from: {list(values)!s:.400}"
            raise BuildError(f"The model has no {what} {name!r}. {hint}")
        if not is_float(values[name].dtype):
            raise BuildError(f"{name!r} is no float tensor, so it has no gradient. Leave it out.")
    return [values[name] for name in names]


def _cotangent(graph: Graph, name: str, y: Value) -> Value:
    type_ = evolve(y._type, contents=None)
    declared = next((info.type.tensor_type for info in graph.metadata.header.graph.output if info.name == name), None)
    if type_.shape is None and declared and declared.HasField("shape"):
        cotangent = graph.declare(f"grad_{name}", evolve(type_, shape=unknowns(len(declared.shape.dim))), "input")
        return shapes.reshape_like(cotangent, y)  # whose rank may differ from run to run
    return graph.declare(f"grad_{name}", type_, "input")


def _write(graph: Graph, outputs: Mapping[str, Value], opset: int | None, store: Store) -> onnx.ModelProto:
    """Exports `outputs` with all of the imported model's inputs, in their order."""
    listed = [graph.inputs.get(info.name, graph.params.get(info.name)) for info in graph.metadata.header.graph.input]
    inputs = list(dict.fromkeys(value for value in (*listed, *graph.inputs.values()) if value is not None))
    model = checked_model(graph, outputs, opset, graph.weights.arrays, inputs, store)
    # Here a running mean is held as a param too, and must not be marked as trainable for that.
    for tensor in model.graph.initializer:
        tensor.doc_string = graph.metadata.notes.get(tensor.name, tensor.doc_string)
    return model
