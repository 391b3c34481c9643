"""The example that trains through a Scan block."""

import re
import runpy

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow


def test_parity_is_learned_for_longer_strings(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/recurrent.py"))
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 95
