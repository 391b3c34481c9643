"""Peak memory, and the time from the start of a script to its first finished step, each in a fresh process."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from batches import picked

STEPS, RUNS = 5, 3
SCRIPTS = {"ours": "step = ours.build(name)[1].step", "theirs": "step = theirs.build(name, {})"}


def measure(library, name):
    """Seconds until the first step is done, and the peak of resident memory in MiB."""
    script = f"""
import {library}, batches
name = {name!r}
{SCRIPTS[library]}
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
        sys.exit(f"{name} failed in {library}.py.")
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


print("| Workload | First step, s | PyTorch's | Peak, MiB | PyTorch's | Ratio of peaks |\n|---|---|---|---|---|---|")
for name in picked(sys.argv[1:], ["CNN", "ResNet-18", "MiniLM"]):
    runs = [[*measure("ours", name), *measure("theirs", name)] for _ in range(RUNS)]
    seconds, peak, their_seconds, their_peak = map(statistics.median, zip(*runs, strict=True))
    print(f"| {name} | {seconds:.2f} | {their_seconds:.2f} | {peak:.0f} | {their_peak:.0f} | {peak / their_peak:.2f} |")
