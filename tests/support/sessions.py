"""Records the models that onnxruntime is given."""

from contextlib import contextmanager
from unittest import mock

import onnx
import onnxruntime

from builder._ir.walk import Live


@contextmanager
def loaded_models():
    """Yields a list that gains the model of each session that is opened in the block."""
    models, real = [], onnxruntime.InferenceSession

    def load(model, *args, **options):
        models.append(onnx.load_from_string(model))
        return real(model, *args, **options)

    with mock.patch.object(onnxruntime, "InferenceSession", load):
        yield models


def assert_profiles(trainer, feeds, models):
    """Checks that `trainer.profile` times exactly these models, and returns the profile."""
    with loaded_models() as profiled:
        profile = trainer.profile(feeds, runs=1)
    assert [len(model.graph.node) for model in profiled] == [len(model.graph.node) for model in models]
    assert profiled == models
    return profile


def lowered_ops(trainer):
    """The ops of a trainer's private step, before it is tuned."""
    return [node.op for node in Live([trainer._step.loss, *trainer._step.after.values()]).nodes]
