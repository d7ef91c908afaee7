"""Rules for the import graph that import-linter's contracts cannot express."""

import sys
from graphlib import TopologicalSorter

import pytest

grimp = pytest.importorskip("grimp", reason="needs the lint extra")

TRAINER_PACKAGES = {"client", "errors", "instrumentation", "integrations", "protocol"}
FRAMEWORKS = {"accelerate", "deepspeed", "keras", "lightning", "pytorch_lightning", "torch", "transformers"}


@pytest.fixture(scope="module")
def import_graph():
    """Includes imports inside functions and under TYPE_CHECKING."""
    return grimp.build_graph("sysmon", include_external_packages=True, cache_dir=None)


def is_trainer_module(module):
    return module.startswith("sysmon.") and module.split(".")[1] in TRAINER_PACKAGES


def test_trainer_side_imports_only_itself_standard_library_and_frameworks(import_graph):
    allowed_packages = sys.stdlib_module_names | FRAMEWORKS
    other_imports = {
        (importer, imported)
        for importer in filter(is_trainer_module, import_graph.modules)
        for imported in import_graph.find_modules_directly_imported_by(importer)
        if imported not in allowed_packages and not is_trainer_module(imported)
    }
    assert other_imports == {("sysmon.client.hdf5_writer", "h5py")}


def test_modules_have_no_import_cycle(import_graph):
    imports = {
        module: import_graph.find_modules_directly_imported_by(module) for module in import_graph.modules
    }
    # `static_order` raises CycleError, which lists the modules of a cycle.
    assert "sysmon.client.run" in list(TopologicalSorter(imports).static_order())
