"""Finds the parameters that a model needs, but that PyTorch's default exporter has optimized away.

A parameter that the file does not mention is mostly harmless: it is unused, or a second name of a tied one. So each
doubt here rests on a second sign.
"""

import re
from collections import defaultdict
from collections.abc import Container, Sequence

import onnx

from builder._models.importing import views
from builder._models.importing.evidence import STATE_IT, guess
from builder._models.importing.folds import REEXPORT
from builder._models.importing.plan import Plan
from builder._models.importing.record import MAX_MERGED, Call, Record, stem
from builder._models.importing.roles import QUANTIZED, Role
from builder._util.origin import layer_of

Nodes = Sequence[tuple[onnx.NodeProto, Call | None]]

_OF_A_LAYER = re.compile(r"(.*[._])?(weight|bias)(_\w+)?")
_BYTES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)  # a conversion spells out their dequantization
_ARITHMETIC = {"add", "sub", "mul", "div"}


def doubt_lost_parameters(
    plan: Plan, record: Record, nodes: Nodes, held: Container[str], seen: Container[str | None]
) -> None:
    """`held` are the parameters that the plan accounts for, and `seen` those that the file mentions."""
    has_bytes = any(tensor.data_type in _BYTES and len(tensor.dims) > 1 for tensor in plan.graph.initializer)
    if any(QUANTIZED.search(node.op_type) for node, _ in nodes) or has_bytes:
        return  # its quantized weights are frozen on purpose
    calls = {call: None for _, call in nodes if call}
    called = {"", *(scope for call in calls for scope in call.scopes), *(layer_of(node) for node, _ in nodes)}
    absent = [name for name in record.parameters.values() if name not in held and name not in plan.tensors]
    unseen = [name for name in absent if name not in seen]

    def doubt(names: Sequence[str], problem: str) -> None:
        for name in names:
            plan.doubt([name], f"The parameter {name!r} {problem}, so it cannot be trained.", REEXPORT)

    read = {record.parameters.get(name) for call in calls for name in call.tensors}
    doubt([name for name in absent if name in read], "is read by the module, but is no tensor of the file")

    present = (
        {call.name for call in calls} | {*plan.taken} | {name for names in record.folds.values() for name in names}
    )
    gone = {name for name in (*(n for call in calls for n in call.tensors), *record.outputs) if name not in present}
    if not _ARITHMETIC.isdisjoint(map(stem, gone)):
        loose = [name for name in unseen if not _OF_A_LAYER.fullmatch(name) and _owner(name) in called]
        doubt(loose, "may have been dropped as a factor of 1 or a term of 0")

    shared = _merged_calls(record, nodes, gone)
    owners, leaves = {*map(_owner, shared)}, {name.rpartition(".")[2] for name in shared}
    twins = [n for n in unseen if _owner(n) in owners or (_owner(n) not in called and n.rpartition(".")[2] in leaves)]
    doubt(twins, "seems to be merged with an equal one that had the same input")

    # A later tool may have dropped the notes that tell merged tensors apart.
    missing = [name for name in unseen if _owner(name) not in called or not _OF_A_LAYER.fullmatch(name)]
    for name, array in plan.arrays.items():
        readers = plan.readers[name]
        if name in held and any(record.call(node) is None for node, _ in readers):
            if (missing or len(readers) > 1) and views.is_uniform(array):
                plan.doubt([name], f"{name!r} may stand for several equal tensors of the module.", REEXPORT)
        elif not plan.is_decided(name) and guess(array, plan.uses.get(name, Role.SETTING))[0] is Role.WEIGHT:
            problem = f"{name!r} may be a constant, or be made from a parameter: the notes on it are gone."
            plan.doubt([name], problem, "Import the model as it was exported. " + STATE_IT)
    for name, tensor in plan.tensors.items() if missing else ():
        untold = [node for node, _ in plan.readers[tensor.stored or ""] if record.call(node) is None]
        if tensor.role is Role.WEIGHT and len(untold) > 1 and tensor.array.size <= MAX_MERGED:
            plan.doubt([name], f"{name!r} may also stand for an equal parameter, such as {missing[0]!r}.", REEXPORT)


def _merged_calls(record: Record, nodes: Nodes, gone: set[str]) -> set[str]:
    """The parameters behind the calls whose result is also read in place of that of a like call, which is `gone`."""
    makers = {name: call for node, call in nodes for name in node.output if call}
    wanted = [(makers.get(name), call.tensors) for node, call in nodes if call for name in node.input]
    wanted += [(call, record.outputs) for call in set(makers.values()) if call.name in record.outputs]
    aliases: dict[Call, set[str]] = defaultdict(set)
    for maker, names in wanted:
        if maker:
            aliases[maker].update(n for n in names if n == maker.name or (n in gone and stem(n) == stem(maker.name)))
    needed = {name for name, call in makers.items() if len(aliases[call]) > 1}
    behind: set[str] = set()
    for node, call in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
            behind.update(call.tensors if call else ())
    return {record.parameters[name] for name in behind if name in record.parameters}


def _owner(name: str) -> str:
    return name.rpartition(".")[0]
