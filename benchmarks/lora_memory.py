"""Peak memory of LoRA on SmolLM2-135M-Instruct: its 4-bit ONNX export here, and PyTorch with peft in float32.

Each side trains in a process of its own, and ours never imports PyTorch. The export takes some minutes, and is kept in
the folder that the first argument names (by default build/lora). Needs the extra `bench`, and Linux.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS, RANK, ALPHA, LR = ["q_proj", "v_proj"], 8, 16, 1e-3
ROWS, TOKENS, STEPS = 2, 128, 8


def export(folder: Path) -> None:
    """Writes the model as it is published for decoding, with a cache of keys and values, and a batch of tokens."""
    import torch
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    ids = AutoTokenizer.from_pretrained(REPOSITORY)(" ".join(text.split()))["input_ids"]
    np.save(folder / "tokens.npy", np.int64(ids[: ROWS * (TOKENS + 1)]).reshape(ROWS, -1))

    model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32, attn_implementation="eager").eval()
    whole, config = model.forward, model.config

    def forward(input_ids, attention_mask, position_ids, past):
        cache = DynamicCache(config=config)
        for layer in range(config.num_hidden_layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = whole(input_ids, attention_mask, position_ids, cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    model.forward = forward
    names = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in names]
    sample = torch.ones(2, 4).long(), torch.ones(2, 9).long(), torch.arange(5, 9).repeat(2, 1), past
    tokens = {0: "batch", 1: "tokens"}
    program = torch.onnx.export(
        model,
        sample,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(tokens, {0: "batch", 1: "total"}, tokens, [{0: "batch", 2: "past"}] * len(names)),
        verbose=False,
    )
    quantizer = MatMulNBitsQuantizer(program.model_proto, block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "model_q4.onnx"), use_external_data_format=True)


def train_here(folder: Path) -> Callable[[], float]:
    from builder import Builder, Trainer, losses, nn, optim

    tokens = np.load(folder / "tokens.npy")
    b = Builder.from_onnx(folder / "model_q4.onnx")
    lora = nn.LoRA(b.outputs, TARGETS, RANK, ALPHA)
    logits = b.without_cache(lora.outputs)["logits"]
    loss = losses.cross_entropy(logits, b.input("label", "int64", ["batch", "tokens"]), axis=-1)
    trainer = Trainer(loss, optim.Adam(lr=LR), params=lora.parameters(), threads=1)
    assert "torch" not in sys.modules
    feeds = {"input_ids": tokens[:, :-1], "attention_mask": np.ones_like(tokens[:, 1:]), "label": tokens[:, 1:]}
    return lambda: trainer.step(feeds)


def train_with_peft(folder: Path) -> Callable[[], float]:
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokens = torch.from_numpy(np.load(folder / "tokens.npy"))
    base = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=TARGETS)).train()
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=LR)

    def step() -> float:
        optimizer.zero_grad()
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        del logits
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


SIDES = {"peft, float32": train_with_peft, "onnxwright, 4 bits": train_here}


def measure(side: str, folder: Path) -> None:
    """Prints this process's peak memory in MiB, mapped files included, its fastest step in seconds, and its losses."""
    step, history, times = SIDES[side](folder), [], []
    for _ in range(STEPS):
        start = time.process_time()
        history.append(step())
        times.append(time.process_time() - start)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(json.dumps([int(peak) / 1024, min(times), history]))


def compare(folder: Path) -> None:
    if not (folder / "model_q4.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, __file__, folder, "export"], check=True)
    results = []
    for side in SIDES:
        printed = subprocess.check_output([sys.executable, __file__, folder, side])
        peak, step, history = json.loads(printed.splitlines()[-1])
        print(f"{side:>18}: peak {peak:.0f} MiB, step {step:.2f} s, loss {history[0]:.2f} to {history[-1]:.2f}")
        results.append(np.array([peak, step]))
    memory, duration = results[1] / results[0]
    print(f"onnxwright / peft: memory {memory:.2f}, time {duration:.2f}")
    if memory > 0.5 or history[-1] >= history[0]:
        sys.exit("The loss should fall, in at most half the memory.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, "export"]:
            export(Path(folder))
        case [folder, side]:
            measure(side, Path(folder))
        case given:
            compare(Path(*given or ["build/lora"]))
