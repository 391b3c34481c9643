"""Peak memory, and the time from the start of a script to its first finished step, each in a fresh process."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from batches import picked

STEPS, RUNS = 5, 3
SCRIPTS = [
    "import ours; step = ours.build(name)[1].step",
    """import ours, pathlib, tempfile
from builder._cpu.native import toolchain
empty_cache = tempfile.TemporaryDirectory()
toolchain.user_cache_path = lambda *_, **__: pathlib.Path(empty_cache.name)
step = ours.build(name, compile=True)[1].step""",
    "import theirs; step = theirs.build(name, {})",
]


def measure(setup, name):
    """Seconds until the first step is done, and the peak of resident memory in MiB."""
    script = f"""
import batches
name = {name!r}
{setup}
for seed in range({STEPS}):
    step(batches.batch(name, seed))
    print(flush=True)
"""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parent, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        seconds = time.perf_counter() - start
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{name} failed in: {setup}")
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


print("| Workload | First step, s | Compiling | PyTorch's | Peak, MiB | Compiled | PyTorch's |\n" + "|---" * 7 + "|")
for name in picked(sys.argv[1:], ["CNN", "ResNet-18", "MiniLM"]):
    seconds, peaks = np.median([[measure(script, name) for script in SCRIPTS] for _ in range(RUNS)], axis=0).T
    print(f"| {name} | {' | '.join([*(f'{each:.2f}' for each in seconds), *(f'{peak:.0f}' for peak in peaks)])} |")
