"""Plans the float tensors of a model's main graph, and declares them."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import onnx
from attrs import astuple

from builder._ir.graph import Graph
from builder._ir.metadata import Doubt, Source, StandIn
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._models.importing import views
from builder._models.importing.evidence import weigh_evidence
from builder._models.importing.names import TiedParams, register_names
from builder._models.importing.plan import Form, Plan, Slot, Stated, Tensor
from builder._models.importing.record import FOLD_NOTE, Record, call_notes
from builder._models.importing.recorded import follow_record
from builder._models.importing.roles import MARKED, NOTED, Role
from builder._util.origin import Origin
from verify._exports import Array, Type

_OLD_EXPORTERS_NAME = re.compile(r"onnx::\w+|/.*_output_0")
_DOUBTS = "onnxwright.doubts"  # in a model's metadata, since an export marks even a guessed role as certain


def decide(
    graph: Graph, plan: Plan, record: Record | None, notes: Mapping[str, str], copies: Mapping[str, str], stated: Stated
) -> None:
    """Gives each tensor its role: by the user's word, else by the exporter's, else by the evidence."""
    header = graph.metadata.header
    if record and all(NOTED.get(note, Role.SETTING) is Role.SETTING for note in notes.values()):
        follow_record(plan, record)
    for name, note in notes.items():
        if note in NOTED and not plan.is_decided(name):
            plan.tensors[name] = Tensor(plan.arrays[name], NOTED[note], MARKED, name)
    from_pytorch = not record and is_from_pytorch(header, plan.graph)
    weigh_evidence(plan, copies, graph.metadata.modules, stated.params, from_pytorch)
    if not record:
        plan.tensors = {name: plan.tensors[name] for name in plan.arrays if name in plan.tensors}
    plan.doubts = list(dict.fromkeys(_take_doubts(header) + plan.doubts))
    plan.apply(stated)
    graph.metadata.provenance.doubts = dict.fromkeys(plan.doubts)
    _store_doubts(header, plan.doubts)


def is_from_pytorch(header: onnx.ModelProto, graph: onnx.GraphProto) -> bool:
    """Quantizers and optimizers sign a file with their own name, but keep the names of most values."""
    names = (name for node in graph.node for name in node.input)
    return header.producer_name == "pytorch" or any(map(_OLD_EXPORTERS_NAME.fullmatch, names))


def note_for_conversion(graph: Graph, record: Record | None, copies: Mapping[str, str]) -> None:
    """Keeps what a later import needs of the value_info and of the Identity copies, which a conversion drops."""
    notes, header = graph.metadata.notes, graph.metadata.header
    if record:
        notes |= {name: f"{FOLD_NOTE}{sources}" for name, sources in record.folds.items() if not notes.get(name)}
        nodes = [node for node in Live(graph.metadata.outputs.values()).nodes if node.source]
        counts = Counter(node.origin.file for node in nodes)
        graph.metadata.calls = {
            n.origin.file: call_notes(n.source) for n in nodes if n.source and counts[n.origin.file] == 1
        }
    if header.producer_name == "pytorch":
        merged = {source: name for name, source in copies.items() if source in notes}
        fix = "Import the model as it was exported, or name the tensor in params= of from_onnx."
        doubts = [
            Doubt((name,), f"A conversion has merged {name!r} with the equal {copy!r}.", fix)
            for name, copy in merged.items()
        ]
        _store_doubts(header, _take_doubts(header) + doubts)


def _store_doubts(header: onnx.ModelProto, doubts: Sequence[Doubt]) -> None:
    if doubts:
        header.metadata_props.add(key=_DOUBTS, value=json.dumps([astuple(doubt) for doubt in doubts]))


def _take_doubts(header: onnx.ModelProto) -> list[Doubt]:
    for index, entry in enumerate(header.metadata_props):
        if entry.key == _DOUBTS:
            text = header.metadata_props.pop(index).value
            try:
                return [Doubt((*map(str, names),), str(problem), str(fix)) for names, problem, fix in json.loads(text)]
            except (ValueError, TypeError, RecursionError):
                break  # not ours
    return []


def hold(graph: Graph, name: str, array: Array, role: Role) -> Value:
    """Declares a tensor as its role says, and returns the value that nodes read."""
    type_ = Type(array.dtype, array.shape)
    if role is Role.WEIGHT:
        return graph.declare(name, type_, "param", array)
    if role is Role.STATISTIC:
        return graph.assignments.stored[graph.declare(name, type_, "state", array)]
    return graph.register(graph.constant(array, name))


def declare(graph: Graph, plan: Plan) -> tuple[dict[str, Value], dict[Slot, Value]]:
    """Declares a plan's tensors. Returns the value of each stored name, and of each input that the plan has settled."""
    provenance = graph.metadata.provenance
    if plan.aliases:
        graph.params = TiedParams(plan.aliases)
    held = {name: hold(graph, name, tensor.array, tensor.role) for name, tensor in plan.tensors.items()}
    for name, tensor in plan.tensors.items():
        provenance.reasons[name] = tensor.reason
        if tensor.module is not None:
            graph.metadata.owners[held[name]] = tensor.module
        if tensor.role >= Role.STATISTIC:
            provenance.sources[name] = _source(plan, tensor)
        elif tensor.stored:
            original = graph.constant(tensor.array)  # a save replaces a value's array, to close the mapped file
            provenance.stand_ins[name] = StandIn(tensor.stored, (), partial(getattr, original, "_array"))
            provenance.standing[held[name]] = name
    register_names(graph, plan)
    made: dict[tuple[str, tuple[str, ...]], Value] = {}

    def value_of(form: Form) -> Value:
        first = plan.tensors[form.pieces[0]]
        if form.view is views.same and (first.stored in (form.stored, None) or first.role is not Role.WEIGHT):
            return held[form.pieces[0]]
        if (key := (form.stored, form.pieces)) not in made:
            made[key] = _view(graph, plan, form, [held[piece] for piece in form.pieces])
        return made[key]

    names = {name: held[name] if name in held else value_of(plan.forms[name]) for name in plan.arrays}
    for name, value in names.items():
        if name not in graph.values.taken:
            graph.values.claim(name, value)
    return names, {slot: value_of(form) for slot, form in plan.reads.items()}


def _view(graph: Graph, plan: Plan, form: Form, pieces: list[Value]) -> Value:
    name, is_stored = form.stored, form.stored in plan.arrays
    while name in graph.values.taken or (name in plan.taken and not (is_stored and name == form.stored)):
        name = graph.values.fresh(form.stored)
    with graph.deriving(Origin(f"the tensor {form.stored!r:.200}", layer=graph.metadata.module_of(pieces[0]))):
        value: Value = form.view(*pieces)
        if value._node is None:
            value = graph.assume(value, value._type)
    value._name = name
    graph.values.claim(name, value)
    if is_stored and all(piece._kind == "param" for piece in pieces):
        graph.metadata.provenance.stand_ins[name] = StandIn(form.stored, form.pieces, form.view)
        graph.metadata.provenance.standing[value] = name
    return value


def _source(plan: Plan, tensor: Tensor) -> Source:
    stored = tensor.stored
    if stored is None:
        return Source((), tensor.array.shape, tensor.extract, tensor.array)
    use, shape = plan.uses.get(stored, Role.WEIGHT), plan.arrays[stored].shape
    # A tensor that was both a weight and a statistic had a numbered copy for the latter.
    is_copy = tensor.role is Role.STATISTIC and use is Role.WEIGHT and f"{stored}_0" not in plan.taken
    may_be_new = (
        not shape or use < Role.STATISTIC or (len(shape) == 1 and any(n.domain for n, _ in plan.readers[stored]))
    )
    default = tensor.array.copy() if may_be_new else None  # a view could keep a data file mapped
    return Source((f"{stored}_0",) * is_copy + (stored,), shape, tensor.extract, default)
