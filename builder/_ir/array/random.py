"""Random masks that are a function of the step's key, the call site, the loop iteration and the position.

Dropout's own generator restarts with every session, so a run could be neither resumed nor repeated.
"""

from __future__ import annotations  # or importing this would load numpy.random

import zlib

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.node import Body, Row
from builder._ir.value import Value
from verify._exports import Array

_GOLDEN_RATIO = 0x9E3779B1  # of 2**32: its multiples spread evenly


def draw_key(rng: np.random.Generator) -> Array:
    return np.array(rng.integers(2**32), np.uint32)


def keep_mask(like: Value, dropped: float) -> Value:
    """A boolean of the shape of `like`, each element false with probability `dropped`."""
    return random_levels(like, f"{like._graph.prefix}mask") > dropped * 2**24 - 0.5


def random_levels(like: Value, stem: str) -> Value:
    """Whole numbers below 2**24, as float32s of the shape of `like`. Each call draws other numbers, by `stem`."""
    graph = like._graph
    site = zlib.crc32(graph.weights.layer_names.fresh(stem).encode())
    first = _scramble(graph.random_key, site, site >> 7)
    for body in graph.frame.chain:
        if isinstance(body, Body | Row):
            first = _scramble(body.index.astype(np.uint32), first, site)
    second = _scramble(first, site >> 3, site)
    bits = _scramble(core.arange(graph, core.count(like)).astype(np.uint32), first, second)
    return shapes.reshape_like((bits >> 8).astype(np.float32), like)  # the top bits are the best mixed


def _scramble(bits: Value, first: Value | int, second: Value | int) -> Value:
    # Multiplying by its own high bits is what mixes: ONNX has no exclusive or below opset 18.
    spread = bits * _GOLDEN_RATIO + first
    bits = spread * (spread >> 15) + second
    return bits * (bits >> 15) + spread
