"""The size of messages, the ranks' threads and the end of a job. The ranks' code is in mpi_team_programs.py."""

import pytest
import test_mpi
from helpers import ROOT

pytestmark = test_mpi.needs_mpi


@pytest.fixture(autouse=True)
def _programs(monkeypatch):
    monkeypatch.setattr(test_mpi, "PROGRAMS", (ROOT / "tests/support/mpi_team_programs.py"))


def test_large_arrays_affinity_masks_and_handled_errors(tmp_path):
    code, output = test_mpi.launch(tmp_path, "all_that_passes")
    assert code == 0, output
    assert "reported and survived" in output


def test_an_error_that_is_not_handled_ends_the_job(tmp_path):
    code, output = test_mpi.launch(tmp_path, "a_rank_raises_while_another_waits_in_a_call_of_its_own")
    assert code != 0
    assert "a hook of the user's" in output
