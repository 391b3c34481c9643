"""The checks of single ops. Each module here is one family: it declares rules, and its `CHECKS` maps ops to checks."""

from importlib import import_module
from pkgutil import iter_modules

from verify._rules.common import OpCheck

_FAMILIES = [import_module(module.name) for module in iter_modules(__path__, f"{__name__}.")]

CHECKS: dict[str, OpCheck] = {op: check for family in _FAMILIES for op, check in getattr(family, "CHECKS", {}).items()}
