"""The example that trains a GPT and samples from it."""

import runpy

import numpy as np
import pytest
from helpers import ROOT
from numpy.testing import assert_allclose

EXAMPLE = runpy.run_path(str(ROOT / "examples/gpt.py"))


@pytest.mark.slow
def test_it_writes_sentences_of_its_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    EXAMPLE["main"]()
    lines = capsys.readouterr().out.splitlines()[1:]
    written = [f"{part.strip()} ." for line in lines for part in line.split(".")[:-1]]
    assert len(set(written) & set(EXAMPLE["sentences"]())) >= 10
    assert sum(sentence not in EXAMPLE["sentences"]() for sentence in written) <= 2


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_the_sampler_follows_the_softmax_of_the_best_logits(b, temperature):
    logits = np.float32([1, 0.5, 2, 0])
    drawn = b.run(EXAMPLE["sample"](b.constant(logits).expand(20_000, 4), temperature, top_k=3))
    odds = np.exp(logits / temperature) * [1, 1, 1, 0]
    assert_allclose(np.bincount(drawn.ravel(), minlength=4) / 20_000, odds / odds.sum(), atol=0.015)
