"""The example with a branch for each row."""

import re
import runpy

import onnx
import pytest
from helpers import ROOT, op_types

pytestmark = pytest.mark.slow


def test_easy_images_leave_early(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/early_exit.py"))
    printed = capsys.readouterr().out
    first, *later = map(int, re.findall(r"(\d+) images leave", printed))
    assert first > sum(later) > 0
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 95
    assert "Loop" not in op_types(onnx.load("early_exit.onnx"))
