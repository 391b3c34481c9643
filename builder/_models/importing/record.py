"""Parses what PyTorch's default exporter writes into a file's metadata."""

import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy

import onnx
from attrs import frozen

from verify._exports import as_text

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FX_NODE, SCOPES = "pkg.torch.onnx.fx_node", "pkg.torch.onnx.name_scopes"
# An export has no value_info, so a converted model carries `folded_from` in the tensor's doc string.
FOLD_NOTE = "folded from "
MAX_MERGED = 1024  # elements of a tensor that the exporter compares with others

_INPUT = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']+)'", re.MULTILINE)
_OUTPUT = re.compile(r"^(\w+): USER_OUTPUT", re.MULTILINE)
_CALL = re.compile(
    r"%(\w+) : \S+ = call_function\[target=([\w.<>]+)\]\(args = \((.*)\), kwargs = \{(.*)\}\)", re.DOTALL
)

_CONVOLUTIONS = [*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)), "convolution"]
BATCH_NORMS = [
    "batch_norm",
    "native_batch_norm",
    *(f"_native_batch_norm_legit{end}" for end in ("", "_no_training", "_functional")),
]
_ONE_TO_ONE = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "pow": "Pow", "where": "Where"}
_ONE_TO_ONE |= {
    "matmul": "MatMul",
    "mm": "MatMul",
    "bmm": "MatMul",
    "embedding": "Gather",
    "maximum": "Max",
    "minimum": "Min",
}
# For a PyTorch op and a node of it, the argument that each input of the node is. None is a number of the op's own.
_ARGUMENTS: dict[tuple[str, str], Sequence[int | None]] = {
    **dict.fromkeys(_ONE_TO_ONE.items(), (0, 1, 2)),
    **{(op, node): (0, 1, 2) for op in _CONVOLUTIONS for node in ("Conv", "ConvTranspose")},
    **{(op, "BatchNormalization"): (0, 1, 2, 3, 4) for op in BATCH_NORMS},
    ("linear", "Gemm"): (0, 1, 2),
    ("linear", "MatMul"): (0, 1),
    ("linear", "Add"): (2, 2),
    ("addmm", "Gemm"): (1, 2, 0),
    ("layer_norm", "LayerNormalization"): (0, 2, 3),
    ("native_layer_norm", "LayerNormalization"): (0, 2, 3),
    # What a conversion to an older opset makes of these
    **{(op, "Mul"): (2, 2) for op in ("layer_norm", "native_layer_norm", "rms_norm")},
    **{(op, "Add"): (3, 3) for op in ("layer_norm", "native_layer_norm")},
    ("rms_norm", "RMSNormalization"): (0, 2),
    ("instance_norm", "InstanceNormalization"): (0, 1, 2),
    ("instance_norm", "BatchNormalization"): (0, 1, 2, 3, 4),
    ("group_norm", "GroupNormalization"): (0, 2, 3),
    ("group_norm", "InstanceNormalization"): (0, None, None),
    ("group_norm", "Mul"): (2, 2),
    ("group_norm", "Add"): (3, 3),
    ("prelu", "PRelu"): (0, 1),
}


@frozen(eq=False)
class Call:
    """One call of a PyTorch op. It may have become several nodes."""

    name: str
    op: str  # such as "linear"
    arguments: tuple[tuple[str, ...], ...]  # for each argument, the tensors in it: none for a number or None
    text: str  # of those arguments
    keywords: str
    scopes: tuple[str, ...]  # the modules around it, outermost first

    @property
    def tensors(self) -> list[str]:
        return [name for names in self.arguments for name in names] + re.findall(r"%(\w+)", self.keywords)

    def argument(self, position: int) -> tuple[str, ...]:
        return self.arguments[position] if position < len(self.arguments) else ()

    def argument_at(self, node: onnx.NodeProto, index: int) -> tuple[str, ...] | None:
        """The tensor that the call was given for an input: none for a number, and None if that is unknown."""
        if (self.op, node.op_type) == ("cat", "Concat") and len(self.argument(0)) == len(node.input):
            return self.argument(0)[index : index + 1]
        if (self.op, node.op_type, index) == ("index", "GatherND", 0) and "None" not in self.text:
            return self.argument(0)  # with indices on its first axes, the exporter's Transpose moves none
        positions = _ARGUMENTS.get((self.op, node.op_type), ())
        if index >= len(positions) or "alpha" in self.keywords or "%" in self.keywords:
            return None
        return () if (position := positions[index]) is None else self.argument(position)


@frozen(eq=False)
class Record:
    """The module's tensors by the names under which calls read them, and the sources of the folded ones."""

    parameters: Mapping[str, str]
    buffers: Mapping[str, str]
    outputs: list[str]
    folds: Mapping[str, list[str]]
    is_intact: bool  # whether no later tool has dropped the notes on the tensors
    _calls: dict[tuple[str, str], Call | None]

    def call(self, node: onnx.NodeProto) -> Call | None:
        """The call that a node came from. All nodes of one call get the same object."""
        notes = _notes(node.metadata_props)
        key = notes.get(_FX_NODE, ""), notes.get(SCOPES, "")
        if key not in self._calls:
            found = _CALL.fullmatch(key[0])
            op = found and found[2].removeprefix("torch.ops.aten.").partition(".")[0]
            self._calls[key] = found and Call(
                found[1], str(op), _split(found[3]), found[3], found[4], (*_names(key[1])[:-1],)
            )
        return self._calls[key]


def read_record(graph: onnx.GraphProto) -> Record | None:
    signature = _notes(graph.metadata_props).get(_SIGNATURE)
    if signature is None:
        return None
    inputs = _INPUT.findall(signature)
    notes = {info.name: _notes(info.metadata_props) for info in graph.value_info if info.metadata_props}
    folds = {t.name: _names(text) for t in graph.initializer if (text := as_text(t.doc_string)).startswith(FOLD_NOTE)}
    folds |= {name: _names(note[_FOLDED_FROM]) for name, note in notes.items() if _FOLDED_FROM in note}
    return Record(
        {name: target for name, kind, target in inputs if kind == "PARAMETER"},
        {name: target for name, kind, target in inputs if kind != "PARAMETER"},
        _OUTPUT.findall(signature),
        folds,
        bool(folds) or any(_KIND in note for note in notes.values()),
        {},
    )


def call_notes(node: onnx.NodeProto) -> list[onnx.StringStringEntryProto]:
    """Copies of the notes from which `Record.call` knows a node's call."""
    return [copy(entry) for entry in node.metadata_props if entry.key in (_FX_NODE, SCOPES)]


def stem(name: str) -> str:
    """The op behind the name of a traced value: "slice" for "slice_2". The exporter's own values are "val"."""
    return re.sub(r"(_\d+)+$", "", name).strip("_")


def _notes(entries: Iterable[onnx.StringStringEntryProto]) -> dict[str, str]:
    return {entry.key: entry.value for entry in entries if isinstance(entry.value, str)}


def _names(text: str) -> list[str]:
    return re.findall("'([^']*)'", text)


def _split(arguments: str) -> tuple[tuple[str, ...], ...]:
    found: list[list[str]] = [[]]
    depth = 0
    for token in re.findall(r"%\w+|[\[\](),]", arguments):
        depth += (token in "[(") - (token in "])")
        if token[0] == "%":
            found[-1].append(token[1:])
        elif token == "," and not depth:
            found.append([])
    return tuple(map(tuple, found))
