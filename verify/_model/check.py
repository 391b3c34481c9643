"""`verify.check`."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

import onnx
from attrs import evolve
from onnx import GraphProto, ModelProto, ValueInfoProto

from verify._attributes import suggestion
from verify._catalogue import error
from verify._files import ModelOrPath, read_model
from verify._findings import Finding
from verify._model.declared import bounded, check_declaration
from verify._model.functions import register_functions
from verify._model.kernels import check_opset
from verify._model.providers import require_kernels
from verify._model.scope import UNKNOWN, KnownValue, Run, Scope, domain_of, without_duplicates
from verify._model.target import check_imported_opset
from verify._model.text import check_text
from verify._model.walk import walk_function, walk_graph
from verify._protos import as_text, is_size_name
from verify._schemas import NEWEST_OPSET
from verify._sizes import Shape, Size, named, shapes_differ, unknown
from verify._types import type_from_proto

error("model.graph", [], "The model has a graph.")
error("model.ir_version", [], "The model states its IR version.")
error("model.opset", [], "The model imports one opset of the standard domain, if it has a node of it.")
error("input.type", [], "Each input of the main graph has a type.")
error("input.shape", [], "With `input_shapes=`: each given shape fits the one that the input declares.")


def check(
    model_or_path: ModelOrPath,
    *,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    opset: int | None = None,
    provider: str | None = None,
) -> list[Finding]:
    """Finds everything that is wrong with a model, without running it.

    Args:
        model_or_path: A ModelProto, or the path of a model's file.
        input_shapes: Sizes to assume for inputs, as in `{"x": [1, 3, 32, 32]}`. None leaves a size as declared.
        opset: Also reports what would fail on a device that has only the standard ops up to this opset.
        provider: Also reports each node that this execution provider of the installed onnxruntime has no kernel for,
            as in "CPUExecutionProvider". Only this imports onnxruntime.

    Returns:
        A `Finding` for each error and warning. The list is empty for a sound model.

    Raises:
        ModelFileError: The file, or one of its data files, cannot be read.
        ValueError: `opset` does not exist, `provider` is not installed or lists no kernels, or `input_shapes` names
            no input or holds an invalid size.
        TypeError: `model_or_path` is neither a model nor a path, or `input_shapes` is not a dict.

    Example:
        >>> import onnx.parser, verify
        >>> model = onnx.parser.parse_model('''
        ...     <ir_version: 10, opset_import: ["" : 21]>
        ...     product (float[2, 3] a, float[4, 5] b) => (float[2, 5] y) { y = MatMul(a, b) }
        ... ''')
        >>> [(finding.severity, finding.rule) for finding in verify.check(model)]
        [('error', 'matmul.inner')]
    """
    if opset is not None and not (_is_int(opset) and 1 <= opset <= NEWEST_OPSET):
        raise ValueError(f"opset is {opset!r}. Choose from 1 to {NEWEST_OPSET}.")
    if provider is not None:
        require_kernels(provider)
    file = read_model(model_or_path)
    model, pins = file.proto, _read_pins(file.proto.graph, input_shapes or {})
    opsets = {domain_of(entry): entry.version for entry in model.opset_import}
    if not opsets and 0 < model.ir_version < 3:
        opsets[""] = 1
    ir_version = model.ir_version if model.ir_version > 0 else onnx.IR_VERSION
    scope = Scope(Run(file, ir_version, opsets, opset and int(opset), pinned=bool(pins), provider=provider), opsets)

    _check_header(scope, model)
    register_functions(scope, model)
    walk_graph(scope, model.graph, _inputs(scope, model.graph, pins))
    scope.run.provider = None  # a function that nothing calls needs no kernels
    for key, function in scope.run.functions.items():
        if key not in scope.run.visited:
            walk_function(scope, "", function, [UNKNOWN] * len(function.input), None)
    check_text(scope, model)
    return without_duplicates(scope.notes)


def _check_header(scope: Scope, model: ModelProto) -> None:
    if not model.HasField("graph"):
        scope.report("model", "model.graph", "The model has no graph.", "Give it one.")
        return
    if model.ir_version < 1:
        scope.report("model", "model.ir_version", f"ir_version is {model.ir_version}.", "Set it, to 3 or more.")
    versions = sorted({entry.version for entry in model.opset_import if not domain_of(entry)})
    own = scope.opsets.get("")
    if own is None and any(not domain_of(node) for node in model.graph.node):
        fix = "Add one to opset_import. A file that lacks it may be truncated."
        scope.report("model", "model.opset", "The model imports no opset of the standard domain.", fix)
    elif len(versions) > 1 or (own is not None and own < 1):
        problem = f"The model imports the standard domain at the opsets {versions}."
        scope.report("model", "model.opset", problem, f"Import one opset, from 1 to {NEWEST_OPSET}.")
    elif own is not None and own > NEWEST_OPSET:
        problem = f"The installed onnx knows opsets up to {NEWEST_OPSET}, so the ops of opset {own} are not checked."
        scope.report("model", "model.unchecked", problem, "Upgrade onnx, or correct opset_import.")
    if model.ir_version > onnx.IR_VERSION:
        problem = f"The installed onnx knows IR versions up to {onnx.IR_VERSION}, not {model.ir_version}."
        scope.report("model", "model.unchecked", problem, "Upgrade onnx, or correct ir_version.")
    check_imported_opset(scope)
    check_opset(scope)


def _read_pins(graph: GraphProto, given: Mapping[str, Sequence[int | None]]) -> dict[str, list[int | None]]:
    if not isinstance(given, Mapping):
        raise TypeError(f"input_shapes is {given!r:.80}. Give a dict such as {{'x': [1, 3, 32, 32]}}.")
    known, stored = {as_text(info.name) for info in graph.input}, {tensor.name for tensor in graph.initializer}
    pins = {}
    for name, sizes in given.items():
        if as_text(str(name)) not in known:
            fed = [as_text(info.name) for info in graph.input if info.name not in stored]
            fix = suggestion(str(name), fed) or f"Its inputs are: {', '.join(fed) or 'none':.300}."
            raise ValueError(f"A shape is given for {name!r}, but the model has no such input. {fix}")
        listed = list(sizes) if isinstance(sizes, Iterable) else [-1]
        if not all(size is None or (_is_int(size) and 0 <= size < 2**63) for size in listed):
            raise ValueError(f"The shape of {name!r} is {sizes!r:.80}. Give a list of sizes of 0 or more, or None.")
        pins[name] = [None if size is None else int(size) for size in listed]
    return pins


def _inputs(scope: Scope, graph: GraphProto, pins: Mapping[str, Sequence[int | None]]) -> list[KnownValue]:
    symbols, inputs = _symbols(graph, pins), []
    for info in graph.input:
        path, type_ = scope.place("input", info.name), type_from_proto(info.type, symbols)
        check_declaration(scope, path, info.type)
        if info.type.WhichOneof("value") in (None, "tensor_type") and not info.type.tensor_type.elem_type:
            scope.report(path, "input.type", f"The input {info.name!r} has no dtype.", "Declare its type.")
        if type_ and info.name in pins:
            type_ = evolve(type_, shape=_pinned(scope, path, info, type_.shape, pins[info.name]))
        inputs.append(KnownValue(bounded(type_)))
    return inputs


def _symbols(graph: GraphProto, pins: Mapping[str, Sequence[int | None]]) -> dict[str, Size]:
    """The size behind each name in the inputs' shapes. Pinning a name in one input pins it in all."""
    pinned: dict[str, set[int]] = {}
    for info in graph.input:
        dims, sizes = info.type.tensor_type.shape.dim, pins.get(info.name, ())
        for dim, size in zip(dims, sizes if len(sizes) == len(dims) else [None] * len(dims), strict=True):
            if is_size_name(dim.dim_param):
                pinned.setdefault(dim.dim_param, set()).update([] if size is None else [size])
    return {name: min(sizes) if len(sizes) == 1 else named(name) for name, sizes in pinned.items()}


def _pinned(
    scope: Scope, path: str, info: ValueInfoProto, shape: Shape | None, sizes: Sequence[int | None]
) -> Shape | None:
    wanted = tuple(unknown() if size is None else size for size in sizes)
    if shape is None:
        return wanted
    if shapes_differ(shape, wanted):
        dims = zip(info.type.tensor_type.shape.dim, shape, strict=False)
        declared = ", ".join(as_text(dim.dim_param) or str(size) for dim, size in dims)
        problem = f"{info.name!r} is declared with the shape [{declared}], so it cannot be {list(wanted)}."
        scope.report(path, "input.shape", problem, "Give a shape that fits, or export the model with symbolic sizes.")
        return shape
    return tuple(old if size is None else size for old, size in zip(shape, sizes, strict=True))


def _is_int(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
