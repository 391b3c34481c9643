"""Peak memory and step time of training through frozen layers: in 4 bits, and as floats. Linux only."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from builder import Builder, Trainer, optim

LAYERS, WIDTH, BLOCK, TOKENS = 96, 1024, 32, 128


def stack(packed: bool) -> onnx.ModelProto:
    rng, arrays = np.random.default_rng(0), {"shift": np.full(WIDTH, 0.1, "float32")}
    lines = ["h0 = Add(x, shift)"]
    for i in range(LAYERS):
        if packed:
            arrays[f"w{i}"] = rng.integers(0, 256, (WIDTH, WIDTH // BLOCK, BLOCK // 2), "uint8")
            arrays[f"s{i}"] = rng.standard_normal(WIDTH * WIDTH // BLOCK, "float32") / 500
            product = f"com.microsoft.MatMulNBits<K={WIDTH}, N={WIDTH}, block_size={BLOCK}>(h{i}, w{i}, s{i})"
        else:
            arrays[f"w{i}"] = rng.standard_normal((WIDTH, WIDTH), "float32") / 100
            product = f"MatMul(h{i}, w{i})"
        lines.append(f"p{i} = {product}  t{i} = Tanh(p{i})  h{i + 1} = Add(h{i}, t{i})")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
        f"g (float[N,{WIDTH}] x) => (float[N,{WIDTH}] h{LAYERS}) {{ {' '.join(lines)} }}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def train(path: str) -> None:
    """Prints this process's peak memory in MiB, and its fastest step in seconds."""
    b = Builder.from_onnx(path)
    trainer = Trainer((b.outputs[f"h{LAYERS}"] ** 2).mean(), optim.SGD(0.01), params=["shift"], threads=1)
    feeds, times = {"x": np.random.default_rng(0).standard_normal((TOKENS, WIDTH), "float32")}, []
    for _ in range(4):
        start = time.process_time()
        trainer.step(feeds)
        times.append(time.process_time() - start)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(int(peak) / 1024, min(times))


def compare() -> None:
    results = []
    for label, packed in (("float32", False), ("4 bits", True)):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(stack(packed), path := Path(folder, "model.onnx"), save_as_external_data=True)
            peak, step = map(float, subprocess.check_output([sys.executable, __file__, path]).split())
        results.append(np.array([peak, step]))
        print(f"{label:>8}: peak {peak:.0f} MiB, step {step:.2f} s")
    memory, duration = results[1] / results[0]
    print(f"4 bits / float32: memory {memory:.2f}, time {duration:.2f}")


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else compare()
