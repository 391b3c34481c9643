import os
import shutil
from unittest import mock

import numpy as np
import pytest
from helpers import sample
from hypothesis import HealthCheck, settings
from models import model_from

from builder import Builder, Trainer
from builder._cpu.native import toolchain

_common = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, max_examples=40, **_common)
settings.register_profile("thorough", max_examples=1000, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_addoption(parser):
    parser.addoption("--compile", action="store_true", help="make compile=True the default of every Trainer")


def pytest_configure(config):
    Trainer.__init__.__wrapped__.__kwdefaults__["compile"] = config.getoption("--compile")


def pytest_sessionfinish(session):
    """With REQUIRE_TORCH set, as in CI, a comparison with PyTorch that was skipped fails the run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = [report.nodeid for report in reporter.stats.get("skipped", []) if "torch" in str(report.longrepr).lower()]
    if skipped and os.environ.get("REQUIRE_TORCH"):
        reporter.write_line(f"\nREQUIRE_TORCH is set, but these were skipped: {skipped}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def b():
    return Builder()


@pytest.fixture
def normalized():
    text = """g (float[N,2,3] x) => (float[N,2,6] y) <float[3] scales = {1, 1, 2}, float half = {0.5}> {
        [conv] c = Conv(x, w)
        [norm] n = BatchNormalization(c, scale, bias, mean, var)
        d = Dropout(n, half)
        r = Resize(d, , scales)
        y = Mul(r, half)
    }"""
    vectors = {name: np.float32([1, 2]) for name in ("scale", "bias", "mean", "var")}
    return model_from(text, w=sample(2, 2, 1, dtype="float32"), **vectors)


@pytest.fixture(scope="module")
def kernel_cache(tmp_path_factory):
    """Keeps compiled kernels out of the user's cache folder."""
    if not shutil.which(os.environ.get("CC", "cc")):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("kernels")
    with mock.patch.object(toolchain, "user_cache_path", return_value=folder):
        yield folder
