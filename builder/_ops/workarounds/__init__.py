"""Equal forms for the nodes that onnxruntime gets wrong. One module a family."""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__, f"{__name__}."):
    import_module(_family.name)
