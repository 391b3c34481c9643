"""What the tests of LoRA share."""

import numpy as np
from quantized_models import normal

RANK, ALPHA = 2, 3


def randomize(b, lora):
    """Gives every factor some numbers. Returns the change of each weight, in PyTorch's layout."""
    arrays = {name: normal(*x.shape, seed=i, scale=0.3) for i, (name, x) in enumerate(lora.named_parameters())}
    b.set_weights(arrays, strict=False)
    pairs = zip(list(arrays.values())[::2], list(arrays.values())[1::2], strict=True)
    return [ALPHA / RANK * np.einsum("or,r...->o...", up.reshape(-1, RANK), down) for down, up in pairs]


def assert_close(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max(), rtol=0)
