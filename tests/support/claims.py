"""Judges inferred types by the arrays of a real run."""

import math
import re

import numpy as np

FORMULAS = {"floor": math.floor, "broadcast": lambda *sizes: np.broadcast_shapes(*sizes)[0]}


def assert_claims_hold(types, arrays, symbols):
    """Each size and element is what its formula gives, and those claimed to be equal are equal."""
    seen = {}
    for type_, array in zip(types, arrays, strict=True):
        assert type_.dtype == array.dtype
        claims = list(zip(type_.shape, array.shape, strict=True)) if type_.shape is not None else []
        if type_.contents is not None:
            claims += zip(type_.contents, array.ravel().tolist(), strict=True)
        for claim, real in claims:
            if claim is not None:
                assert seen.setdefault(claim, real) == real
            if claim is not None and not re.search(r"[?\[]|\*\d+\.", str(claim)):
                assert eval(str(claim), {**FORMULAS, **symbols, "inf": math.inf}) == real, (type_, symbols)
