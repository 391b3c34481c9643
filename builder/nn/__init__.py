"""Layers, with PyTorch's formulas, defaults, argument names and weight layouts.

A layer makes its weights at its first call, from its input's sizes and dtype, and shares them at later calls.
"""

from builder.nn._attention import MultiheadAttention
from builder.nn._conv_transpose import ConvTranspose
from builder.nn._dense import Conv, Embedding, Linear
from builder.nn._layer import Sequential
from builder.nn._norms import GroupNorm, LayerNorm, RMSNorm
from builder.nn._recurrent import GRU, LSTM, RNN
from builder.nn._regularizers import BatchNorm, Dropout

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "Sequential",
]
