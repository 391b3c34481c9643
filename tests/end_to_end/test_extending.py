"""The manual's two files are all that a new op needs."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow

PROGRAM = """
import numpy as np
from onnx.defs import OpSchema, register_schema

tensor, axis = OpSchema.FormalParameter("X", "T"), OpSchema.Attribute("axis", OpSchema.AttrType.INT, "", required=True)
parts = {"inputs": [tensor], "outputs": [tensor], "attributes": [axis]}
register_schema(OpSchema("Reverse", "", 29, type_constraints=[("T", ["tensor(float)"], "")], **parts))

import verify
from builder import Builder

b = Builder(opset=29)
x = b.input("x", "float32", [3])
y = b.op.Reverse(x, axis=0)
(slope,) = b.grad((y * [1.0, 2.0, 3.0]).sum(), x)
print(*(array.tolist() for array in b.run([y, slope], {"x": [4, 5, 6]})))
print(*(node.op_type for node in b.to_onnx({"y": y}, opset=21).graph.node))
try:
    b.op.Reverse(x, axis=1)
except verify.VerifyError as error:
    print(error.findings[0].rule)
"""


def test_an_op_takes_two_files(tmp_path):
    for package in "builder", "verify":
        shutil.copytree(ROOT / package, tmp_path / package)
    check, family = re.findall(r"```py\n(.*?)```", (ROOT / "docs/extending.md").read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "verify/_rules/reverse.py").write_text(check, encoding="utf-8")
    (tmp_path / "builder/_ops/families/reverse.py").write_text(family, encoding="utf-8")
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["[6.0, 5.0, 4.0] [3.0, 2.0, 1.0]", "Slice", "reverse.axis"]
