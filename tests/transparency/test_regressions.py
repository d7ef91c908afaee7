"""Known ways for instrumentation to change a training, each with its expected values."""

import pytest

from tests.transparency.comparison import TIMEOUT_SECONDS, assert_case_is_transparent

pytestmark = pytest.mark.timeout(2 * TIMEOUT_SECONDS)


def test_lightning_callback_index_is_unchanged(get_case_results):
    observations = assert_case_is_transparent(get_case_results("lightning_cases"), "callback_index")
    assert observations["callback_types"] == ["ModelCheckpoint"]


def test_transformers_callback_index_is_unchanged(get_case_results):
    observations = assert_case_is_transparent(get_case_results("transformers_cases"), "callback_index")
    assert observations["callback_types"] == ["DefaultFlowCallback", "CountingCallback"]


@pytest.mark.parametrize("module_name", ["lightning_cases", "transformers_cases"])
def test_pickled_trainer_loads_without_sysmon(get_case_results, module_name):
    observations = assert_case_is_transparent(get_case_results(module_name), "pickled_trainer")
    assert "trainer" in observations["pickles"]


def test_stream_length_is_not_called(get_case_results):
    observations = assert_case_is_transparent(get_case_results("user_code_cases"), "stream_length")
    assert observations["calls"] == {"ShuffledStream.__iter__": 2}


@pytest.mark.parametrize("optimizer_name", ["muon", "adafactor", "custom"])
def test_fullgraph_optimizer_compiles_and_its_steps_are_counted(get_case_results, optimizer_name):
    observations = assert_case_is_transparent(
        get_case_results("compiler_cases"), f"fullgraph_{optimizer_name}"
    )
    assert observations["dynamo"]["graph_count"] > 0
    assert observations["dynamo"]["graph_break_count"] == 0


@pytest.mark.parametrize(("case_name", "expected"), [("script_save", [1, 1]), ("script_backward", [2, 2])])
def test_jit_script_compiles_instrumented_functions(get_case_results, case_name, expected):
    assert assert_case_is_transparent(get_case_results("compiler_cases"), case_name)["result"] == expected


def test_subprocess_under_python_without_sysmon_has_unchanged_output(get_case_results):
    observations = assert_case_is_transparent(get_case_results("pytorch_cases"), "subprocess_without_sysmon")
    assert observations["outputs"] == ["0.5\n"] * 4
