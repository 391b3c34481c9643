"""One module for each family of ops: its gradients, its decompositions and its versions.

Every module here is imported, so a new one needs no other change. At ties and kinks the gradients follow PyTorch.
"""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__, f"{__name__}."):
    import_module(_family.name)
