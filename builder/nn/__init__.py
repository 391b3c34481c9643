"""Modules and layers, with PyTorch's formulas, defaults, argument names and weight layouts.

A layer makes its weights at its first call, from its input's sizes and dtype, and shares them at later calls.
"""

from typing import TYPE_CHECKING

from builder.nn import init as init
from builder.nn._activations import (
    ELU,
    GELU,
    Hardswish,
    Identity,
    LeakyReLU,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from builder.nn._attention import MultiheadAttention
from builder.nn._containers import ModuleDict, ModuleList, Sequential
from builder.nn._conv_transpose import ConvTranspose
from builder.nn._dense import Conv, Embedding, Linear
from builder.nn._hints import missing_name
from builder.nn._lora.lora import LoRA
from builder.nn._module import Module
from builder.nn._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from builder.nn._pooling import AdaptiveAvgPool, AdaptiveMaxPool, AvgPool, MaxPool
from builder.nn._recurrent import GRU, LSTM, RNN
from builder.nn._regularizers import BatchNorm, ChannelDropout, Dropout
from builder.nn._reshaping import Flatten, PixelShuffle, Unflatten, Upsample

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AvgPool",
    "BatchNorm",
    "ChannelDropout",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "Hardswish",
    "Identity",
    "InstanceNorm",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LoRA",
    "LogSoftmax",
    "MaxPool",
    "Mish",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "PReLU",
    "PixelShuffle",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "Unflatten",
    "Upsample",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        raise AttributeError(missing_name(name, __all__))
