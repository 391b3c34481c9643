"""Generated files are current, and the stubs of `b.op` accept what the ops do."""

import runpy
import subprocess
import sys

import pytest
from helpers import ROOT

from verify._schemas import NEWEST_OPSET, find_schema, op_names


@pytest.mark.parametrize("path", sorted(ROOT.glob("scripts/generate_*.py")), ids=lambda path: path.stem)
def test_generated_file_is_current(path):
    script = runpy.run_path(str(path))
    assert script["TARGET"].read_text(encoding="utf-8") == script["render"](), "Run `make generate`."


def right_calls():
    """For each version of each op: its fewest arguments, and all of them by position and by name."""
    for schema in {find_schema(op, opset) for op in op_names() for opset in range(1, NEWEST_OPSET + 1)} - {None}:
        every = [f"{name}=x" for name in schema.attributes if name not in (port.name for port in schema.inputs)]
        needed = [f"{name}=x" for name, attribute in schema.attributes.items() if attribute.required]
        forms = [["x"] * schema.source.min_input + needed, ["x"] * len(schema.inputs) + every]
        if not any(port.variadic for port in schema.inputs):
            forms.append([f"{port.name}=x" for port in schema.inputs] + every)
        yield from (f"op.{schema.op}({', '.join(arguments)})" for arguments in forms)


@pytest.mark.slow
def test_mypy_accepts_every_version_and_rejects_mistakes(tmp_path):
    wrong = ["op.Convv(x, x)", "op.Conv(x, x, stride=[2, 2])", "op.Conv(x)", "op.MaxPool(x, kernel_shape=x, pad=x)"]
    head = ["from typing import Any", "from stub import Ops", "op: Ops", "x: Any"]
    (tmp_path / "stub.pyi").write_text((ROOT / "builder/_api/op.pyi").read_text())
    (tmp_path / "use.py").write_text("\n".join([*head, *wrong, *sorted(set(right_calls()))]))
    # Reading NumPy and onnx would take ten times as long, and `make lint` does it.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=skip", "--cache-dir=/dev/null"]
    command = [sys.executable, "-m", "mypy", *options, "use.py", "stub.pyi"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = {int(line.split(":")[1]) for line in printed.splitlines() if line.startswith("use.py") and "error" in line}
    assert lines == set(range(len(head) + 1, len(head) + len(wrong) + 1)), printed
