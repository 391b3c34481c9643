"""Resident memory while a file of packed 4-bit weights is opened, run and trained. Linux only: it reads /proc."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

LAYERS, WIDTH, BLOCK = 64, 2048, 128
# Times the file's size. MatMulNBits lays its weights out once more, in each session that is open.
LIMITS = {"DequantizeLinear": 2.5, "MatMulNBits": 4.0}

PROGRAM = """
import re, numpy as np, onnxruntime
from builder import Builder, Trainer, optim

def memory(key):
    return int(re.search(key + r":\\s*(\\d+) kB", open("/proc/self/status").read())[1]) * 1024

start, feeds = memory("VmRSS"), {"h0": np.ones((8, 2048), "float32")}
b = Builder.from_onnx("model.onnx")
y, found = next(iter(b.outputs.values())), [memory("VmRSS")]
for factor in range(2, 6):
    b.run(y * factor, feeds)
    found.append(memory("VmRSS"))
Trainer((y * y).mean(), optim.SGD(1e-6), params="bias").step(feeds)
print(*(size - start for size in (found[0], found[1], found[-1], memory("VmRSS"), memory("VmHWM"))))
"""


def chain(form: str) -> onnx.ModelProto:
    rng, nodes = np.random.default_rng(0), [helper.make_node("Add", ["h0", "bias"], ["h1"])]
    tensors = [numpy_helper.from_array(np.zeros(WIDTH, np.float32), "bias")]
    for layer in range(1, LAYERS + 1):
        x, q, s, w, y = f"h{layer}", f"q{layer}", f"s{layer}", f"w{layer}", f"h{layer + 1}"
        data, scales = rng.bytes(WIDTH**2 // 2), np.float32(rng.normal(0, 0.005, (WIDTH, WIDTH // BLOCK)))
        tensors.append(numpy_helper.from_array(scales, s))
        if form == "MatMulNBits":
            tensors.append(helper.make_tensor(q, TensorProto.UINT8, [WIDTH, WIDTH // BLOCK, BLOCK // 2], data, True))
            sizes = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": BLOCK}
            nodes.append(helper.make_node(form, [x, q, s], [y], domain="com.microsoft", **sizes))
        else:
            tensors.append(helper.make_tensor(q, TensorProto.INT4, [WIDTH, WIDTH], data, True))
            nodes += [helper.make_node(form, [q, s], [w], block_size=BLOCK), helper.make_node("MatMul", [x, w], [y])]
    x, y = (helper.make_tensor_value_info(f"h{layer}", TensorProto.FLOAT, ["N", WIDTH]) for layer in (0, LAYERS + 1))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph(nodes, "chain", [x], [y], tensors), opset_imports=opsets, ir_version=10)


print(f"{'times the size of the file':<32}", *(f"{name:>9}" for name in ("open", "run", "4 runs", "train", "peak")))
over = False
for form, limit in LIMITS.items():
    for external in (False, True):
        with tempfile.TemporaryDirectory() as name:
            onnx.save(chain(form), Path(name, "model.onnx"), save_as_external_data=external, location="weights")
            size = sum(file.stat().st_size for file in Path(name).iterdir())
            output = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=name)
        ratios = [int(word) / size for word in output.split()]
        print(f"{form + ', data file' * external:<32}", *(f"{ratio:9.2f}" for ratio in ratios), flush=True)
        over |= ratios[-1] > limit
if over:
    sys.exit(f"A peak is above its limit, of {LIMITS}.")
