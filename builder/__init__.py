"""Build, differentiate and train ONNX graphs.

Start with `Builder`, which makes the graph's `Value`s, and `Trainer`. The examples in the docstrings assume
`from builder import *`, `import numpy as np` and `import onnx`.
"""

from builder._ir.value import Value  # isort: skip  (first, because it and the array operations import each other)

import importlib as _importlib
import typing as _typing

from builder._api.builder import Builder
from builder._api.conditional import Conditional
from builder._api.loop import Loop
from builder._ir.dim import Dim, SizeComparison
from builder._ir.public_nodes import Node
from builder._util.errors import (
    BuildError,
    CheckpointError,
    ConversionError,
    FeedError,
    MissingGradientError,
    NonFiniteError,
    RunError,
)

# The module of each name that building and exporting do not need. It is imported at the name's first use.
_LAZY = {
    "History": "_train.history",
    "Profile": "_train.profile",
    "Summary": "_inspect.summary",
    "Trainer": "_train.trainer",
    "convert": "_models.transforms",
    "draw": "_inspect.drawing",
    "losses": "losses",
    "nn": "nn",
    "optim": "optim",
    "simplify": "_models.transforms",
    "summary": "_inspect.summary",
    "vjp": "_models.transforms",
    "xp": "xp",
}

if _typing.TYPE_CHECKING:
    from builder import losses, nn, optim, xp
    from builder._inspect.drawing import draw
    from builder._inspect.summary import Summary, summary
    from builder._models.transforms import convert, simplify, vjp
    from builder._train.history import History
    from builder._train.profile import Profile
    from builder._train.trainer import Trainer
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'builder' has no attribute {name!r}")
        module = _importlib.import_module(f"builder.{_LAZY[name]}")
        return module if _LAZY[name] == name else getattr(module, name)

    def __dir__():
        return sorted({*globals(), *_LAZY})


__all__ = [
    "BuildError",
    "Builder",
    "CheckpointError",
    "Conditional",
    "ConversionError",
    "Dim",
    "FeedError",
    "History",
    "Loop",
    "MissingGradientError",
    "Node",
    "NonFiniteError",
    "Profile",
    "RunError",
    "SizeComparison",
    "Summary",
    "Trainer",
    "Value",
    "convert",
    "draw",
    "losses",
    "nn",
    "optim",
    "simplify",
    "summary",
    "vjp",
    "xp",
]
