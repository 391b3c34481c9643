"""Ops on which onnx's inference gives a false shape, or ends the process."""

from verify._rules.common import OpCheck, Shapes
from verify._rules.settings import check_choices
from verify._site import Site
from verify._sizes import unknowns


def _normalize_strings(site: Site) -> Shapes:
    check_choices(site)
    shape = site.shape(0)
    # onnx reads a symbolic size as 0.
    return [unknowns(len(shape))] if shape and not all(isinstance(size, int) for size in shape) else None


CHECKS: dict[str, OpCheck] = {"StringNormalizer": _normalize_strings}
