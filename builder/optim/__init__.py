"""Optimizers, with the formulas, defaults and argument names of `torch.optim`, and learning-rate schedules."""

from builder.optim._optimizers import SGD, Adam, AdamW, RMSprop
from builder.optim._schedules import Cosine, StepDecay, Warmup

__all__ = ["SGD", "Adam", "AdamW", "Cosine", "RMSprop", "StepDecay", "Warmup"]
