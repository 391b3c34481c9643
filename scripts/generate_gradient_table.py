"""Writes the table that says, for each standard op, whether it has a gradient."""

from pathlib import Path

from builder._onnx.subgraphs import SUBGRAPH_READERS
from builder._ops.decompositions import DECOMPOSITIONS
from builder._ops.gradients import INPUT_RULES, JOINT_RULES, REFUSED, REMARKS, STRAIGHT_THROUGH, ZERO
from builder._ops.versions import NEWEST_REVIEWED
from verify._schemas import NEWEST_OPSET, find_schema, op_names

TARGET = Path(__file__).parents[1] / "docs/gradient-table.md"

HEADING = f"""# The gradient of each op

Every standard op up to opset {NEWEST_REVIEWED}, from the rules themselves: `make generate` writes this page. A refused
op between `xs` and `y` is a `MissingGradientError`, and so is a refused form of another op.
[Gradients](gradients.md) says how to give one a rule of your own.

"""


def has_floats(op: str, side: str) -> bool:
    schemas = filter(None, (find_schema(op, opset) for opset in range(1, NEWEST_OPSET + 1)))
    kinds = {kind for schema in schemas for port in getattr(schema, side) for kind in port.kinds}
    return any("float" in kind or "double" in kind for kind in kinds)


def place(op: str) -> tuple[str, str] | None:
    """The op's gradient and the reason for it, or None if it passes no floats on."""
    if op in ZERO:
        return "zero", ZERO[op]
    if op in REFUSED:
        return "refused", REFUSED[op]
    if op not in {*SUBGRAPH_READERS, *STRAIGHT_THROUGH} and not (
        has_floats(op, "inputs") and has_floats(op, "outputs")
    ):
        return None
    if any(op in table for table in (INPUT_RULES, JOINT_RULES, DECOMPOSITIONS, SUBGRAPH_READERS, REMARKS)):
        return "yes", REMARKS.get(op, "")
    raise LookupError(f"{op} passes floats on, but has no rule, no decomposition and no reason for that.")


def render() -> str:
    places = {op: place(op) for op in op_names()}
    plain = [op for op, placed in places.items() if placed == ("yes", "")]
    rows = [f"| {op} | {placed[0]} | {placed[1]} |" for op, placed in places.items() if placed and placed[1]]
    others = [op for op, placed in places.items() if placed is None]
    return (
        f"{HEADING}## Differentiable in every form\n\n{', '.join(plain)}.\n\n"
        "## With a remark, zero on purpose, or refused\n\n| Op | Gradient | Why, or how |\n|---|---|---|\n"
        + "\n".join(rows)
        + f"\n\n## No float input, or no float output\n\nA gradient ends at these.\n\n{', '.join(others)}.\n"
    )


if __name__ == "__main__":
    TARGET.write_text(render(), encoding="utf-8")
