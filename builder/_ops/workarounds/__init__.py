"""Equivalent forms for the nodes that onnxruntime gets wrong. Every module here is imported, in the order of names."""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__, f"{__name__}."):
    import_module(_family.name)
