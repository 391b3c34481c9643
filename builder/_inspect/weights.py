"""The list of an imported model's tensors, with their roles."""

from collections import defaultdict
from collections.abc import Iterable

from builder._autodiff.flow import sources
from builder._ir.graph import Graph
from builder._ir.value import Value
from verify._exports import as_text

_ROLES = ("param", "state", "constant")


def weights_report(graph: Graph) -> str:
    """A line for each tensor, then one for each doubt. Names are whole, so that they can be copied."""
    provenance, reached = graph.metadata.provenance, _reached(graph.metadata.outputs.values())
    ties = defaultdict(list)
    for name, stand_in in provenance.stand_ins.items():
        for piece in stand_in.pieces:
            ties[piece].append(name)
    doubted = {name for doubt in provenance.doubts for name in doubt.names}
    tensors = sorted(map(graph.values.taken.__getitem__, provenance.reasons), key=lambda x: _ROLES.index(x._kind))
    rows = [["Tensor", "Type", "Role", "Gradient", "Tied to", "Reason"]]
    for tensor in tensors:
        name, has_gradient = tensor.name, tensor._kind == "param" and tensor in reached
        role = tensor._kind + "?" * (name in doubted)
        rows.append(
            [
                name,
                str(tensor._type),
                role,
                "yes" if has_gradient else "no",
                ", ".join(ties[name]) or "-",
                provenance.reasons[name],
            ]
        )
    cells = [list(map(as_text, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if provenance.doubts:
        lines += ["", "A Trainer refuses these, unless from_onnx has accept_guesses=True:"]
        lines += [as_text(f"  {doubt.problem} {doubt.fix}") for doubt in provenance.doubts]
    return "\n".join(lines)


def _reached(outputs: Iterable[Value]) -> set[Value]:
    reached: set[Value] = set()
    pending = list(outputs)
    while pending:
        if (value := pending.pop()) not in reached:
            reached.add(value)
            pending += sources(value)
    return reached
