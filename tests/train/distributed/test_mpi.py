"""Training on several ranks, in real processes. Their code is in mpi_programs.py."""

import pytest
from mpi_jobs import launch, needs_mpi

from builder import BuildError, Trainer, optim


def succeed(folder, *names, ranks=2):
    code, output = launch(folder, *names, ranks=ranks)
    assert (code, output.split()) == (0, list(names)), output


@pytest.mark.slow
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
        "an_earlier_checkpoint_unties_weights_on_all_ranks",
    )


@pytest.mark.slow
@needs_mpi
def test_a_killed_rank_ends_the_job_which_resumes_exactly(tmp_path):
    code, output = launch(tmp_path, "a_rank_is_killed")
    assert code != 0, output
    succeed(tmp_path, "the_job_resumes")


@pytest.mark.slow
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
