"""The checks of single ops. Each module here is one family: it declares rules, and its `CHECKS` maps ops to checks."""

from importlib import import_module
from pkgutil import iter_modules

from verify._rules.common import OpCheck

CHECKS: dict[str, OpCheck] = {}

for _family in iter_modules(__path__, f"{__name__}."):
    for _op, _check in getattr(import_module(_family.name), "CHECKS", {}).items():
        assert _op not in CHECKS, f"{_family.name} has a second check for {_op}"
        CHECKS[_op] = _check
