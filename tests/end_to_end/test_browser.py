"""Steps run in headless Chromium, on onnxruntime-web, and give Python's losses."""

import json
import os
import runpy
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from helpers import ROOT
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from builder import Trainer, losses, nn, optim

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/browser"
CHROMIUM = shutil.which(os.environ.get("CHROMIUM", "chromium"))
NEEDS = {
    "Chromium (put chromium on PATH, or its path in CHROMIUM)": CHROMIUM,
    "Node.js": shutil.which("node"),
    "the npm packages (run `npm ci` in examples/browser)": (EXAMPLE / "node_modules/playwright-core").exists(),
}


@pytest.fixture
def example():
    if missing := [need for need, found in NEEDS.items() if not found]:
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)(f"Missing: {'; '.join(missing)}")
    return SimpleNamespace(**runpy.run_path(EXAMPLE / "build.py"))


def in_chromium(job, site):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever).start()
        command = [
            "node",
            Path(__file__).with_name("drive_browser.mjs"),
            CHROMIUM,
            f"http://127.0.0.1:{server.server_port}/",
            job,
            site,
        ]
        try:
            return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout)
        finally:
            server.shutdown()


def python_steps(trainer, data, epochs, batch_size):
    steps = []
    trainer.fit(data, epochs, batch_size, shuffle=False, on_step=lambda _, logs: steps.append(logs), progress=False)
    return steps


@pytest.fixture
def site(example, tmp_path):
    example.write_digits_site(tmp_path)
    return tmp_path


def test_the_page_trains_the_digits_as_python_does(example, site):
    (trainer, _), (data, held_out) = example.digits_model(), example.split_digits()
    seen, steps = in_chromium("page", site), python_steps(trainer, data, 5, 50)
    dots = seen["dots"]

    assert_allclose([dot["loss"] for dot in dots], [step["loss"] for step in steps], rtol=1e-3)
    assert [dot["branch"] for dot in dots] == ["bright" if step["bright"] else "dark" for step in steps]
    assert {dot["branch"] for dot in dots} == {"bright", "dark"}
    assert dots[-1]["y"] > dots[0]["y"] + 60  # a factor of ten lower

    assert seen["stopped"]["dots"] < len(dots)
    assert seen["stopped"]["status"] == f"Stopped after step {seen['stopped']['dots']} of 150."
    assert seen["status"] == "Finished after step 150 of 150."
    assert seen["focus"] == "train"
    assert not seen["saveAtFirst"]
    assert not seen["saveAfterReload"]
    assert seen["saved"] == "Saved trained.safetensors: the weights and AdamW's state after step 150."

    resumed, logits = example.digits_model()
    resumed.load_state(load_file(site / "trained.safetensors"))
    session = onnxruntime.InferenceSession(resumed.export({"logits": logits}).SerializeToString())
    guesses = np.array([session.run(None, {"x": image[None]})[0].argmax() for image in held_out["x"]])
    accuracy = np.mean(guesses == held_out["label"])
    assert accuracy > 0.9
    assert seen["accuracy"].startswith(f"After step 150: {accuracy:.1%} right, of 297 images")
    assert float(seen["accuracyAtFirst"].split()[3].rstrip("%")) < 30
    assert [int(caption[0]) for caption in seen["captions"]] == guesses[:12].tolist()
    assert_allclose(resumed.step(data), trainer.step(data), rtol=1e-3)


def test_the_chart_is_legible_on_a_phone_and_keeps_small_losses_apart(site):
    seen = in_chromium("phone", site)
    assert seen["smallestLabel"] >= 13
    assert seen["rightmost"] <= 360
    assert min(np.diff([0, *seen["heights"]])) > 10


def test_a_failed_download_names_its_file(site):
    seen = in_chromium("failures", site)
    assert len(seen) == 5
    assert [name for name, status in seen.items() if f"{name} cannot be loaded" not in status] == []


def test_the_arrays_have_the_mode_of_the_other_files(example, site):
    (site / "state.safetensors").chmod(0o600)
    example.write_digits_site(site)
    assert {path.stat().st_mode for path in site.glob("*.safetensors")} == {(site / "step.onnx").stat().st_mode}


def test_an_embedding_with_cross_entropy_and_any_batch_size(example, b, tmp_path):
    ids, label = b.input("ids", "int64", ["N", 5]), b.input("label", "int64", ["N"])
    logits = nn.Linear(3)(nn.Embedding(7, 16)(ids).mean(1))
    trainer = Trainer(losses.cross_entropy(logits, label), optim.Adam(lr=0.05))
    tokens = np.random.default_rng(0).integers(7, size=(8 * 30 + 3, 5))
    data = {"ids": tokens, "label": tokens.min(1) % 3}
    example.write_site(tmp_path, trainer, data)
    (tmp_path / "index.html").write_text("<!doctype html>")
    found = in_chromium("steps", tmp_path)
    assert_allclose(found, [step["loss"] for step in python_steps(trainer, data, 1, 8)], rtol=1e-4)
