"""A user's optimizer, moving averages and the losses on two ranks. Their code is in mpi_optimizer_programs.py."""

import pytest
from mpi_jobs import launch, needs_mpi


@pytest.mark.slow
@needs_mpi
def test_the_ranks_give_the_state_of_one_process(tmp_path):
    code, output = launch(tmp_path, program="mpi_optimizer_programs.py")
    assert code == 0, output
