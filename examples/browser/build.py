"""Writes a site that trains the digits model in a browser: python examples/browser/build.py FOLDER"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save
from sklearn.datasets import load_digits

from builder import Builder, Trainer, Value, losses, nn, optim

HERE = Path(__file__).parent
RUNTIME = HERE / "node_modules/onnxruntime-web/dist"
HELD_OUT = 297  # leaves 1,500 images to train on

Arrays = dict[str, np.ndarray]


def digits_model() -> tuple[Trainer, Value]:
    b = Builder()
    x = b.input("x", "float32", ["N", 1, 8, 8])
    label = b.input("label", "int64", ["N"])

    h = nn.BatchNorm()(nn.Conv(16, 3, padding=1)(x)).relu()
    h = nn.Dropout(0.1)(h.max_pool(kernel_shape=[2, 2], strides=[2, 2]).flatten())

    bright = x.mean() > 0.305
    with b.if_(bright) as cond:
        cond.yield_(nn.Linear(10, name="bright")(h))
    with cond.else_():
        cond.yield_(nn.Linear(10, name="dark")(h))
    logits = cond.result()

    return Trainer(losses.cross_entropy(logits, label), optim.AdamW(lr=1e-2), metrics={"bright": bright}), logits


def split_digits() -> tuple[Arrays, Arrays]:
    """Returns the images to train on and those that are held out, shuffled."""
    digits = load_digits()
    parts = np.split(np.random.default_rng(0).permutation(len(digits.target)), [-HELD_OUT])
    data, held_out = (
        {"x": np.float32(digits.images[i, None] / 16), "label": np.int64(digits.target[i])} for i in parts
    )
    return data, held_out


def prediction_model(trainer: Trainer, logits: Value) -> onnx.ModelProto:
    """Returns an export whose trained weights are inputs, so that the page can feed it the latest ones."""
    model, state = trainer.export({"logits": logits}), trainer.state()
    for weight in [tensor for tensor in model.graph.initializer if tensor.name in state]:
        model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
        model.graph.initializer.remove(weight)
    return model


def write_arrays(path: Path, arrays: Arrays) -> None:
    # save_file would let only the owner read it, and a web server often runs as another user.
    path.unlink(missing_ok=True)
    # safetensors writes an array's memory as it lies, whatever its strides.
    path.write_bytes(save({name: np.asarray(array, order="C") for name, array in arrays.items()}))


def write_site(folder: Path, trainer: Trainer, data: Arrays) -> None:
    """Writes the page, the runtime and what page/training.js needs for any model."""
    shutil.copytree(HERE / "page", folder, dirs_exist_ok=True)
    for name in ("ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm"):
        shutil.copy(RUNTIME / name, folder)
    onnx.save(trainer.step_model(), folder / "step.onnx")
    write_arrays(folder / "state.safetensors", trainer.state())
    write_arrays(folder / "data.safetensors", data)


def write_digits_site(folder: Path) -> None:
    (trainer, logits), (data, held_out) = digits_model(), split_digits()
    write_site(folder, trainer, data)
    onnx.save(prediction_model(trainer, logits), folder / "predict.onnx")
    write_arrays(folder / "held-out.safetensors", held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not RUNTIME.is_dir():
        parser.error(f"onnxruntime-web is not installed. Run `npm ci` in {HERE}, or use `make browser`.")
    write_digits_site(folder)
