"""The fine-tuning example, on the real model."""

import re
import runpy

import numpy as np
import onnx
import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow

hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")


@pytest.fixture
def pretrained():
    try:
        paths = [hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("tokenizer.json", "onnx/model.onnx")]
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded from Hugging Face: {error}")
    return paths[-1]


def weights_in(path):
    tensors = onnx.load(path).graph.initializer
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors if tensor.data_type == tensor.FLOAT}


def test_every_weight_trains_and_the_held_out_accuracy_rises(pretrained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/finetune.py")
    before, after = map(float, re.findall(r"accuracy \w+: ([\d.]+)%", capsys.readouterr().out))
    assert before < 45
    assert after >= 75
    old, new = weights_in(pretrained), weights_in("finetuned.onnx")
    assert len(old) == 101
    assert [name for name in old if np.array_equal(old[name], new[name])] == []
