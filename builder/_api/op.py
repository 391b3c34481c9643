"""`b.op`. Editors and type checkers read the generated `op.pyi` in place of this file, so the code is elsewhere."""

from builder._api.op_calls import Ops

__all__ = ["Ops"]
