"""The providers and the cores that a trainer runs on."""

import os
import subprocess
import sys
from types import SimpleNamespace

import onnxruntime
import pytest

from builder import RunError, Trainer, optim

CPU = "CPUExecutionProvider"


@pytest.mark.parametrize("providers", [["Missing"], ["Missing", CPU], [CPU, ("Missing", {})], "Missing"])
def test_a_missing_provider_is_an_error(b, providers):
    with pytest.raises(RunError, match=f"'Missing' is not available.*{CPU}"):
        Trainer(b.param("w", 1.0), optim.SGD(), providers=providers)


def test_a_provider_that_does_not_start_is_an_error(b, monkeypatch):
    """onnxruntime's CUDA build lists its provider without a GPU too, and then runs on the CPU."""
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", CPU])
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda model, options, _, **more: real(model, options, [CPU], **more)
    )
    with pytest.raises(RunError, match="'CUDAExecutionProvider' did not start"):
        Trainer(b.param("w", 1.0), optim.SGD(), providers=["CUDAExecutionProvider", CPU])


@pytest.mark.parametrize("providers", [None, CPU, [(CPU, {})]])
def test_a_trainer_names_its_providers(b, providers):
    assert Trainer(b.param("w", 1.0), optim.SGD(), providers=providers).providers == [CPU]


ON_ONE_CORE = """
import os
allowed = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(0, allowed)

import numpy as np
from builder import Builder, Trainer, nn, optim

b = Builder()
y = nn.Linear(64)(b.input("x", "float32", ["N", 64]))
trainer, feeds = Trainer(y.mean(), optim.SGD()), {"x": np.ones((512, 64))}
trainer.step(feeds), trainer.evaluate(feeds), b.run(y, feeds)
print(all(os.sched_getaffinity(int(thread)) == allowed for thread in os.listdir("/proc/self/task")))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux's affinity masks")
def test_threads_stay_within_the_affinity_mask():
    assert subprocess.check_output([sys.executable, "-c", ON_ONE_CORE], text=True).split() == ["True"]


def test_webgpu_without_its_package_names_the_extra(b, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    with pytest.raises(RunError, match=r"onnxwright\[gpu\]"):
        Trainer(b.param("w", 1.0), optim.SGD(), providers=["WebGpuExecutionProvider"])


def test_webgpu_without_an_adapter_says_so(b, monkeypatch):
    plugin = SimpleNamespace(get_library_path=str)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    monkeypatch.setattr(onnxruntime, "register_execution_provider_library", lambda name, path: None)
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", plugin)
    with pytest.raises(RunError, match="no GPU adapter"):
        b.run(b.constant(1.0), providers=["WebGpuExecutionProvider"])
