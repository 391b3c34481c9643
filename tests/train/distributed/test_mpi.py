"""Training on several ranks, in real processes. Their code is in mpi_programs.py."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from builder import BuildError, Trainer, optim

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
PROGRAMS = ROOT / "tests/support/mpi_programs.py"
needs_mpi = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs the mpi extra")


def launch(folder, *names, ranks=2):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, PROGRAMS, *names]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output, _ = job.communicate(timeout=180)
        finally:
            job.terminate()  # unlike a kill, this lets mpiexec end its ranks
    return job.returncode, output


def succeed(folder, *names, ranks=2):
    code, output = launch(folder, *names, ranks=ranks)
    assert (code, output.split()) == (0, list(names)), output


@needs_mpi
def test_two_ranks(tmp_path):
    succeed(
        tmp_path,
        "the_ranks_give_the_weights_of_one_process",
        "fit_gives_the_history_of_one_process",
        "a_weight_is_updated_if_any_rank_used_it",
        "the_ranks_draw_different_masks_and_share_statistics",
        "a_bad_batch_on_one_rank_fails_the_step_on_all",
        "what_cannot_be_shared_is_reported",
        "the_ranks_share_the_axis_of_the_rows",
    )


@needs_mpi
def test_a_killed_rank_ends_the_job_which_resumes_exactly(tmp_path):
    code, output = launch(tmp_path, "a_rank_is_killed")
    assert code != 0, output
    succeed(tmp_path, "the_job_resumes")


@needs_mpi
@pytest.mark.parametrize(
    ("name", "message"), [("a_rank_raises", "ZeroDivisionError"), ("a_rank_exits", "rank 1 is at the end of its")]
)
def test_a_rank_that_leaves_ends_the_job(tmp_path, name, message):
    code, output = launch(tmp_path, name)
    assert code != 0
    assert message in output


def test_comm_must_be_a_communicator(b):
    with pytest.raises(BuildError, match=r"MPI\.COMM_WORLD"):
        Trainer(b.param("w", 1.0), optim.SGD(), comm=True)
