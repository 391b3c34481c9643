"""Nodes that break each rule, one module a family.

A case is (rule, a pattern in its message, op, opset, inputs, attributes), and then its number of outputs if that is
not 1. Among the inputs a tuple is the shape of a float32 input, None omits one, and anything else is a constant.

A case in MODELS is (rule, a pattern in its message, model), and then the options of `verify.check` if it needs any.
"""

from importlib import import_module
from pkgutil import iter_modules

_FAMILIES = [import_module(module.name) for module in iter_modules(__path__, f"{__name__}.")]

ERRORS = [(*case, 1)[:7] for family in _FAMILIES for case in getattr(family, "ERRORS", ())]
WARNINGS = [(*case, 1)[:7] for family in _FAMILIES for case in getattr(family, "WARNINGS", ())]
MODELS = [(*case, {})[:4] for family in _FAMILIES for case in getattr(family, "MODELS", ())]
