"""The rules of single ops. Each module here is one family, whose `RULES` maps ops to their checks."""

from importlib import import_module
from pkgutil import iter_modules

from verify._rules.common import ShapeRule

_FAMILIES = [import_module(module.name) for module in iter_modules(__path__, f"{__name__}.")]

RULES: dict[str, ShapeRule] = {op: rule for family in _FAMILIES for op, rule in getattr(family, "RULES", {}).items()}
