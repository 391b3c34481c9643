"""The size of messages, the ranks' threads and the end of a job. The ranks' code is in mpi_world_programs.py."""

import pytest
from mpi_jobs import launch, needs_mpi

pytestmark = [pytest.mark.slow, needs_mpi]
PROGRAM = "mpi_world_programs.py"


def test_large_arrays_affinity_masks_and_handled_errors(tmp_path):
    code, output = launch(tmp_path, "all_that_passes", program=PROGRAM)
    assert code == 0, output
    assert "reported and survived" in output


def test_an_error_that_is_not_handled_ends_the_job(tmp_path):
    code, output = launch(tmp_path, "a_rank_raises_while_another_waits_in_a_call_of_its_own", program=PROGRAM)
    assert code != 0
    assert "a hook of the user's" in output
