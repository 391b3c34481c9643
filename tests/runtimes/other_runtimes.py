"""Loads a model on another runtime, as a function from a dict of feeds to a dict of outputs."""

import importlib
import os
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator


@cache
def require(package):
    """Imports a runtime. Without it the test is skipped, or fails if REQUIRE_RUNTIMES is set."""
    sys.modules["openvino_telemetry"] = None  # its import then fails, and OpenVINO uses a stub that sends nothing
    return importlib.import_module(package) if os.environ.get("REQUIRE_RUNTIMES") else pytest.importorskip(package)


def _reference(model):
    evaluator, names = ReferenceEvaluator(model), [info.name for info in model.graph.input]

    def run(arrays):
        with np.errstate(all="ignore"):  # integers wrap around, and Where discards what is not finite
            return evaluator.run(None, dict(zip(names, arrays, strict=True)))

    return run


def _openvino(model):
    core = require("openvino").Core()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}  # or some CPUs compute in bfloat16
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", options)
    return lambda arrays: compiled(arrays).to_tuple()


def _tract(model):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        runnable = require("tract").onnx().load(path).into_model().into_runnable()
    return lambda arrays: [tensor.to_numpy() for tensor in runnable.run(arrays)]


RUNTIMES = {"reference": _reference, "openvino": _openvino, "tract": _tract}


def load(runtime, model):
    """Inputs and outputs go by position, since OpenVINO renames an input that is also an output."""
    run, graph = RUNTIMES[runtime](model), model.graph

    def by_name(feeds):
        results = run([np.asarray(feeds[info.name]) for info in graph.input])
        return {info.name: np.array(result) for info, result in zip(graph.output, results, strict=True)}

    return by_name
