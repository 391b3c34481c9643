"""Modules and layers, with PyTorch's formulas, defaults, argument names and weight layouts.

A layer makes its weights at its first call, from its input's sizes and dtype, and shares them at later calls.
"""

from typing import TYPE_CHECKING

from builder.nn import init as init
from builder.nn._attention import MultiheadAttention
from builder.nn._containers import ModuleDict, ModuleList, Sequential
from builder.nn._conv_transpose import ConvTranspose
from builder.nn._dense import Conv, Embedding, Linear
from builder.nn._hints import missing_name
from builder.nn._module import Module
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
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "RMSNorm",
    "Sequential",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        raise AttributeError(missing_name(name, __all__))
