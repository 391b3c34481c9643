"""Starts a program of this folder on several MPI ranks."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs the mpi extra")


def launch(folder, *names, program="mpi_programs.py", ranks=2):
    """Runs the functions `names` of `program` in `folder`, and returns the job's exit status and output."""
    command = [MPIEXEC, "-n", str(ranks), sys.executable, Path(__file__).with_name(program), *names]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output, _ = job.communicate(timeout=180)
        finally:
            job.terminate()  # unlike a kill, this lets mpiexec end its ranks
    return job.returncode, output
