import os
from pathlib import Path
from unittest import mock

import pytest
from gpu_models import WEBGPU

from builder import Builder, RunError

SOFTWARE_DRIVER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")  # in Debian's chromium package


@pytest.fixture(scope="session")
def _adapter():
    """Starts WebGPU, on Chromium's software driver if that is installed. Gives the reason if it cannot."""
    software = {"VK_ICD_FILENAMES": str(SOFTWARE_DRIVER), "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
    with mock.patch.dict(os.environ, software if SOFTWARE_DRIVER.exists() else {}):
        b = Builder()
        y = -b.input("x", "float32", [])
        try:
            b.run(y, {"x": 1}, providers=WEBGPU)  # its session keeps the device open
        except RunError as error:
            yield str(error)
        else:
            yield None


@pytest.fixture(autouse=True)
def _needs_webgpu(_adapter):
    if _adapter:
        (pytest.fail if os.environ.get("REQUIRE_WEBGPU") else pytest.skip)(_adapter)
