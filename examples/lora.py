"""Trains LoRA through the published 8-bit all-MiniLM-L6-v2, and through its float file for comparison.

It downloads 113 MB from Hugging Face. The task is that of finetune.py: its messages are model-written and
model-labelled, and every fourth one is held out.
"""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from builder import Builder, Trainer, losses, nn, optim

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

with Path(__file__).with_name("finetune.csv").open(encoding="utf-8-sig", newline="") as file:
    texts, names = zip(*((row["text"], row["label"]) for row in csv.DictReader(file)), strict=True)
classes, labels = np.unique(names, return_inverse=True)
held_out = np.arange(len(texts)) % 4 == 3

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()
fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
encoded = tokenizer.encode_batch(texts)
tokens = {name: np.int64([getattr(each, field) for each in encoded]) for name, field in fields.items()}
training = {name: array[~held_out] for name, array in (tokens | {"label": labels}).items()}

for model in ("model_quantized", "model"):
    b = Builder.from_onnx(hf_hub_download(REPOSITORY, f"onnx/{model}.onnx"))
    lora = nn.LoRA(b.outputs, ["query", "value"], rank=8, alpha=16)

    # The first numbers of the sentence's embedding serve as the scores, so all that is learned is in the adapters.
    mask = b.inputs["attention_mask"].astype("float32")[:, :, None]
    logits = 4 * (lora.outputs["last_hidden_state"][:, :, : len(classes)] * mask).sum(1) / mask.sum(1)
    loss = losses.cross_entropy(logits, b.input("label", "int64", ["batch_size"]))
    Trainer(loss, optim.AdamW(lr=3e-3), params=lora.parameters()).fit(training, epochs=4, batch_size=20)

    lora.save(f"{model}_adapter")
    b.save(f"{model}_adapted.onnx", {"logits": logits})
    session = onnxruntime.InferenceSession(f"{model}_adapted.onnx")
    (scores,) = session.run(None, {name: array[held_out] for name, array in tokens.items()})
    print(f"{model}.onnx, {lora}: held-out accuracy {np.mean(scores.argmax(1) == labels[held_out]):.1%}")
