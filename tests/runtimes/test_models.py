"""Steps and exports of whole models on other runtimes."""

import sys

import pytest
from helpers import op_types
from other_runtimes import RUNTIMES, require
from portable_cases import CASES, ROWS, check_export, check_step, train

pytestmark = pytest.mark.slow

# tract has no Loop, and loads no second If.
NO_STEP_ON_TRACT = {
    *("digits", "nested_branches", "branch_for_each_row"),
    *("rnn", "gru", "lstm", "scan", "loop", "ctc"),
}
NO_EXPORT_ON_TRACT = {"nested_branches", "branch_for_each_row", "loop"}


def cases(beyond_tract):
    every = [(name, batch, runtime) for name in CASES for batch in ("N", ROWS) for runtime in RUNTIMES]
    return [(name, batch, runtime) for name, batch, runtime in every if runtime != "tract" or name not in beyond_tract]


@pytest.mark.parametrize(("name", "batch", "runtime"), cases(NO_STEP_ON_TRACT))
def test_steps(name, batch, runtime):
    check_step(runtime, train(name, batch))


@pytest.mark.parametrize(("name", "batch", "runtime"), cases(NO_EXPORT_ON_TRACT))
def test_exports(name, batch, runtime):
    check_export(runtime, train(name, batch))


@pytest.mark.parametrize(
    ("name", "runtime"), [("cnn", "tract"), ("cnn", "reference"), ("digits", "openvino"), ("gru", "openvino")]
)
def test_steps_at_opset_11(name, runtime):
    check_step(runtime, train(name, "N", 11))


def test_tract_is_excused_only_where_it_lacks_an_op():
    models = [train(name, "N").step for name in NO_STEP_ON_TRACT]
    for ops in map(op_types, models + [train(name, "N").export for name in NO_EXPORT_ON_TRACT]):
        assert "Loop" in ops or ops.count("If") > 1


def test_openvino_sends_no_telemetry():
    require("openvino")
    senders = [
        module.tm for name, module in sys.modules.items() if name.startswith("openvino.") and hasattr(module, "tm")
    ]
    assert all(sender.__name__.endswith("telemetry_stub") for sender in senders)
    with pytest.raises(ImportError):
        import openvino_telemetry  # noqa: F401
