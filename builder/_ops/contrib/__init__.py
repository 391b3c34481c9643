"""Decompositions of the ops outside the standard domain: onnxruntime's contrib ops, and those of ai.onnx.ml.

Every module here is imported, so a new one needs no other change. registry.py says how to write one.
"""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__, f"{__name__}."):
    import_module(_family.name)
