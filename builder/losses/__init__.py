"""Losses, with the formulas, defaults and argument names of `torch.nn.functional`."""

from builder.losses._ctc import ctc_loss
from builder.losses._probabilities import binary_cross_entropy_with_logits, cross_entropy, kl_div, nll_loss
from builder.losses._regression import huber_loss, l1_loss, mse_loss, smooth_l1_loss

__all__ = [
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "ctc_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "nll_loss",
    "smooth_l1_loss",
]
