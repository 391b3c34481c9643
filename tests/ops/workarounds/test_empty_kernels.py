"""Empty inputs on which onnxruntime's own kernels end or hang the process, which is therefore another one."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import run_model

from builder import Builder, ConversionError, FeedError


def quantized(filters):
    x, w, zero = np.ones((1, 1, 3), "uint8"), np.ones((filters, 1, 2), "uint8"), np.uint8(0)
    return [x, np.float32(1), zero, w, (filters,), np.zeros(filters, "uint8"), np.float32(1), zero]


# An op, its inputs when empty and when not, its attributes, and the empty result's shape or words of the error.
CASES = [
    ("Conv", [(1, 1, 3), (1, 1, 0)], [(1, 1, 3), (1, 1, 2)], {}, "empty W"),
    ("ConvTranspose", [(1, 1, 0, 2, 2), (1, 1, 2, 2, 2)], [(1, 1, 2, 2, 2)] * 2, {}, "empty X"),
    ("QLinearConv", quantized(0), quantized(2), {}, "empty w"),
    ("RoiAlign", [(1, 1, 0, 3), (1, 4), np.int64([0])], [(1, 1, 3, 3), (1, 4), np.int64([0])], {}, "empty X"),
    ("InstanceNormalization", [(1, 2, 0), (2,), (2,)], [(1, 2, 3), (2,), (2,)], {}, "empty input"),
    ("Einsum", [(0, 2, 2)], [(3, 2, 2)], {"equation": "bii->b"}, (0,)),
    ("Einsum", [(2, 0, 2)], [(2, 3, 2)], {"equation": "iji"}, (0,)),
    ("STFT", [(1, 8, 1), np.int64(2), (0,)], [(1, 8, 1), np.int64(2), (4,)], {}, "STFT are empty"),
    ("STFT", [(1, 8, 1), np.int64(2), None, np.int64(0)], [(1, 8, 1), np.int64(2), None, np.int64(4)], {}, "STFT"),
    ("Unique", [(3, 0)], [(3, 2)], {"axis": 0}, "slices along axis 0"),
]


def build(op, inputs, attrs, symbolic):
    b, dtype = Builder(), "float16" if op in ("InstanceNormalization", "RoiAlign") else "float32"
    arrays = [np.arange(np.prod(x), dtype=dtype).reshape(x) if isinstance(x, tuple) else x for x in inputs]
    feeds = {f"x{index}": array for index, array in enumerate(arrays) if array is not None}
    fed = {name: b.input(name, a.dtype, [None] * a.ndim if symbolic else a.shape) for name, a in feeds.items()}
    return b, b.emit(op, [fed.get(f"x{index}") for index in range(len(inputs))], attrs)[0], feeds


def run_empty_inputs():
    for op, inputs, _, attrs, outcome in CASES:
        print(op, flush=True)
        for symbolic in (True, False) if op not in ("Conv", "STFT") else (True,):  # the verifier refuses the rest
            b, y, feeds = build(op, inputs, attrs, symbolic)
            if isinstance(outcome, tuple):
                assert b.run(y, feeds).shape == run_model(b.to_onnx({"y": y}), feeds)["y"].shape == outcome
                continue
            with pytest.raises((FeedError, ConversionError), match=outcome):
                b.run(y, feeds)
            with pytest.raises(Exception, match=f"Gather|{outcome}"):
                run_model(b.to_onnx({"y": y}), feeds)


@pytest.mark.slow
def test_each_gives_a_result_or_an_error():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}  # so that the script finds `helpers`
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("op", "inputs", "attrs"), [(op, inputs, attrs) for op, _, inputs, attrs, _ in CASES])
def test_other_sizes_give_what_they_give_when_fixed(op, inputs, attrs):
    found, expected = (b.run(y, feeds) for b, y, feeds in (build(op, inputs, attrs, each) for each in (True, False)))
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-5, strict=True)


if __name__ == "__main__":
    run_empty_inputs()
