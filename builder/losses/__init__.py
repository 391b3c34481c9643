"""Losses, with the formulas, defaults and argument names of `torch.nn.functional`."""

from builder.losses._losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss

__all__ = ["binary_cross_entropy_with_logits", "cross_entropy", "mse_loss"]
