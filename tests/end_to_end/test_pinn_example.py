"""The example that solves a differential equation."""

import runpy

import numpy as np
from helpers import ROOT
from numpy.testing import assert_allclose


def test_the_solution_is_the_exact_one():
    example = runpy.run_path(str(ROOT / "examples/pinn.py"))
    x, t = np.random.default_rng(1).random((2, 500))
    found = example["b"].run(example["u"], {"x": x, "t": t})
    assert_allclose(found, np.exp(-0.1 * np.pi**2 * t) * np.sin(np.pi * x), atol=0.01)
