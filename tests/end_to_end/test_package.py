"""The built package runs the main job from another folder."""

import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True, **options).stdout


def test_the_installed_package_trains_the_digits(tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, ROOT)
    assert (site / "builder/py.typed").exists()
    assert (site / "verify/py.typed").exists()
    elsewhere = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert python("-c", "import builder; print(builder.__file__)", **elsewhere).startswith(str(site))

    printed = python(ROOT / "examples/digits.py", **elsewhere)
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 95
    assert [int(steps) > 50 for steps in re.findall(r"trained in (\d+)", printed)] == [True, True]
    assert (tmp_path / "digits.onnx").exists()


def test_building_and_exporting_do_not_import_onnxruntime():
    program = """
import sys, verify
assert "builder" not in sys.modules
from builder import Builder, nn
b = Builder()
b.to_onnx({"y": nn.Dropout()(b.input("x", "float32", [2]))})
print("onnxruntime" in sys.modules)
"""
    assert python("-c", program) == "False\n"
