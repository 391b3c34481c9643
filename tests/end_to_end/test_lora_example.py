"""The LoRA example, on the real models."""

import re
import runpy

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow

hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")


def test_the_quantized_model_learns_as_well_as_the_float_one(tmp_path, monkeypatch, capsys):
    try:
        for name in ("tokenizer.json", "onnx/model.onnx", "onnx/model_quantized.onnx"):
            hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
    except OSError as error:
        pytest.skip(f"The models cannot be downloaded from Hugging Face: {error}")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/lora.py")
    quantized, floats = map(float, re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out))
    assert min(quantized, floats) >= 75
    assert abs(quantized - floats) <= 10
    assert (tmp_path / "model_quantized_adapted.onnx").stat().st_size < 25e6
    assert (tmp_path / "model_quantized_adapter/adapter_model.safetensors").stat().st_size < 4e5
