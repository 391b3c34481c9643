"""The built package runs the main job from another folder, and its types serve a user's program."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, ROOT)
    return site


@pytest.fixture
def elsewhere(site, tmp_path):
    """The options for a process outside the clone that finds the installed package first."""
    return {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}


def test_the_installed_package_trains_the_digits(site, elsewhere, tmp_path):
    assert (site / "builder/py.typed").exists()
    assert (site / "verify/py.typed").exists()
    assert python("-c", "import builder; print(builder.__file__)", **elsewhere).startswith(str(site))

    printed = python(ROOT / "examples/digits.py", **elsewhere)
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 95
    assert [int(steps) > 50 for steps in re.findall(r"trained in (\d+)", printed)] == [True, True]
    assert (tmp_path / "digits.onnx").exists()


def test_a_typical_program_passes_strict_mypy_and_runs(elsewhere, tmp_path):
    program = shutil.copy(ROOT / "tests/end_to_end/typed_program.py", tmp_path)
    command = [sys.executable, "-m", "mypy", "--strict", "--warn-unreachable", program]
    checked = subprocess.run(command, capture_output=True, text=True, **elsewhere)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    python("-W", "error", program, **elsewhere)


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
