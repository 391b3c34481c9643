"""Optimizers, with the formulas, defaults and argument names of `torch.optim`, and learning-rate schedules."""

from builder.optim._average import averaged
from builder.optim._base import Optimizer
from builder.optim._optimizers import SGD, Adam, AdamW, RMSprop
from builder.optim._schedules import Cosine, StepDecay, Warmup

__all__ = ["SGD", "Adam", "AdamW", "Cosine", "Optimizer", "RMSprop", "StepDecay", "Warmup", "averaged"]
