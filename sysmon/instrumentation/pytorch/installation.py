"""Installs the patches for PyTorch and for the libraries that are already imported."""

import sys

from sysmon.instrumentation.context import context
from sysmon.instrumentation.pytorch.cuda_graphs import patch_graphs
from sysmon.instrumentation.pytorch.dynamo import exclude_from_compiler
from sysmon.instrumentation.pytorch.library_patches import PATCHES_BY_MODULE
from sysmon.instrumentation.pytorch.loader_patches import patch_loaders
from sysmon.instrumentation.pytorch.loop_detector import TrainingLoopDetector
from sysmon.instrumentation.pytorch.patches import patch_gradients, patch_saves


def install_patches() -> None:
    """Call it again after importing a library. Nothing here imports the compiler, which takes a second."""
    patch_loaders()
    patch_gradients()
    patch_saves()
    patch_graphs()
    for module_name, (last_name, patch_module) in PATCHES_BY_MODULE.items():
        # The module may be in the middle of its import, before the definition.
        if last_name in getattr(module := sys.modules.get(module_name), "__dict__", ()):
            patch_module(module)
    exclude_from_compiler()


def attach() -> None:
    """Detect hand-written training loops, in every thread."""
    context.create_default_adapter = TrainingLoopDetector
    install_patches()
