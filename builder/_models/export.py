"""From values to a checked ModelProto: simplify, convert, write, check."""

from collections.abc import Mapping, Sequence

import onnx

from builder._ir.copy import Copy
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.outputs import read_named
from builder._ir.value import Value
from builder._onnx.checker import full_check
from builder._onnx.convert import write
from builder._onnx.header import all_nodes
from builder._onnx.portable.driver import portable
from builder._onnx.writer import ROLES, Store, embed
from builder._passes.driver import run_pass
from builder._passes.simplify import CommonSubexpressions, Identities, simplifications
from builder._runtime.folding import folding
from builder._util.arguments import check_opset
from builder._util.collector import collector_paused
from builder._util.errors import BuildError
from verify import check
from verify._exports import Array, Shape, report, shapes_differ, type_from_proto


def export(
    graph: Graph,
    outputs: Mapping[str, Value],
    opset: int | None,
    store: Store = embed,
    arrays: Mapping[str, Array] | None = None,
) -> onnx.ModelProto:
    outputs = read_named(graph, outputs, "outputs")
    if not outputs:
        raise BuildError('A model needs an output. Give at least one, as in {"y": y}.')
    return checked_model(graph, outputs, opset, arrays or graph.weights.arrays, store=store)


@collector_paused()
def checked_model(
    graph: Graph,
    outputs: Mapping[str, Value],
    opset: int | None,
    frozen: Mapping[str, Array],
    declared: Sequence[Value] = (),
    store: Store = embed,
) -> onnx.ModelProto:
    """Returns a simplified model that is valid ONNX.

    The `frozen` weights are initializers. The others are inputs, as are all of `declared`, frozen or not.
    """
    opset = graph.opset if opset is None else check_opset(opset)
    fed = {value.name for value in declared}
    fixed = {name: array for name, array in frozen.items() if name not in fed}
    simplified = _simplify(graph, [*outputs.values(), *declared], fixed)
    values = portable(simplified.outputs, opset, fixed)
    copies, inputs = dict(zip(outputs, values, strict=False)), values[len(outputs) :]
    written = write(values[0]._graph, copies, opset, frozen, inputs, store, exporting=True)
    model = written.model
    for tensor in model.graph.initializer if graph.metadata.merged else ():
        if id(written.stored[tensor.name]._array) in graph.metadata.merged:
            tensor.doc_string = ROLES["param"]
    _restore_calls(model.graph, written.nodes, graph)
    _restore_interface(model.graph, graph, outputs)
    if not (unranked := _unranked(model.graph)):
        _check(model)
    elif _unranked(graph.metadata.header.graph):  # the imported file left a rank open too, which runtimes accept
        _check_unranked(model)
    else:
        raise BuildError(
            f"The rank of {unranked[0].name!r} is unknown, but ONNX requires one of a model's inputs and outputs. "
            "Give an input a shape, and an output a rank with .reshape(...) or .ravel()."
        )
    return model


def _unranked(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [info for info in (*graph.input, *graph.output) if not _has_rank(info)]


def _check_unranked(model: onnx.ModelProto) -> None:
    """onnx's checker would stop at the first missing rank, so our check stands in for it."""
    if faults := [finding for finding in check(model) if finding.severity == "error"]:
        raise BuildError(f"The model would not be valid. {report(f'At {faults[0].node}', faults[0])}")


def _check(model: onnx.ModelProto) -> None:
    """onnx's checker infers shapes last. Its inference is wrong for some valid nodes, so our check decides then."""
    try:
        full_check(model)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        if isinstance(error, onnx.checker.ValidationError) or any(f.severity == "error" for f in check(model)):
            raise BuildError(f"onnx.checker refuses the model: {error}") from error


def _simplify(graph: Graph, outputs: Sequence[Value], frozen: Mapping[str, Array]) -> Copy:
    identities = Identities()
    rewrites = [
        *folding(graph, training=False, frozen=frozen),
        *simplifications(identities),
        CommonSubexpressions(identities),
    ]
    return run_pass(graph, outputs, rewrites)


def _restore_calls(written: onnx.GraphProto, nodes: Mapping[str, Node], graph: Graph) -> None:
    """Gives the nodes that replace an imported one its exporter's notes, from which an import tells the weights."""
    for proto in all_nodes(written.node) if graph.metadata.calls else ():
        if not proto.metadata_props and (node := nodes.get(proto.name)) and not node.origin.op:
            proto.metadata_props.extend(graph.metadata.calls.get(node.origin.file, ()))


def _restore_interface(written: onnx.GraphProto, graph: Graph, outputs: Mapping[str, Value]) -> None:
    """Declares an imported model's inputs and outputs as the file did, unless that was wrong."""
    kept = [
        info
        for info in graph.metadata.header.graph.output
        if outputs.get(info.name) is graph.metadata.outputs.get(info.name)
    ]
    read = {name for node in all_nodes(written.node) for name in node.input}
    inferred = {info.name: _shape(info) for info in written.output if info.name in read}
    for infos, originals in ((written.input, graph.metadata.header.graph.input), (written.output, kept)):
        by_name = {info.name: info for info in originals if _has_rank(info)}
        for info in infos:
            if (original := by_name.get(info.name)) and not shapes_differ(_shape(original), _shape(info)):
                info.CopyFrom(original)
                for dim in info.type.tensor_type.shape.dim:
                    if dim.dim_value < 0:  # an unknown size to exporters and runtimes, but a number to onnx
                        dim.ClearField("dim_value")
    # A declared size may be that of the exporter's sample. onnxruntime would trust it in the nodes that follow.
    for info in written.output:
        if info.name in inferred and info.name not in graph.inputs:
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                if (own := inferred[info.name]) is None or not isinstance(own[axis], int):
                    dim.ClearField("dim_value")


def _shape(info: onnx.ValueInfoProto) -> Shape | None:
    type_ = type_from_proto(info.type, {})
    return type_.shape if type_ else None


def _has_rank(info: onnx.ValueInfoProto) -> bool:
    return info.HasField("type") and (not info.type.HasField("tensor_type") or info.type.tensor_type.HasField("shape"))
