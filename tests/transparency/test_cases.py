"""Each function `case_*` in scripts/*_cases.py behaves identically with and without sysmon."""

import pytest

from tests.transparency.comparison import (
    SCRIPT_DIRECTORY,
    TIMEOUT_SECONDS,
    assert_case_is_transparent,
    list_case_names,
)

pytestmark = pytest.mark.timeout(2 * TIMEOUT_SECONDS)

MODULE_NAMES = sorted(path.stem for path in SCRIPT_DIRECTORY.glob("*_cases.py"))
CASES = [(module_name, name) for module_name in MODULE_NAMES for name in list_case_names(module_name)]


@pytest.mark.parametrize(("module_name", "case_name"), CASES)
def test_case_is_transparent(get_case_results, module_name, case_name):
    assert_case_is_transparent(get_case_results(module_name), case_name)


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_exit_status_and_output_at_import_and_exit_are_unchanged(get_case_results, module_name):
    results = get_case_results(module_name)
    assert results["monitored"]["process"] == results["baseline"]["process"]
