"""Loads `sysmon` from the launcher's installation, and instruments a framework once the script imports it.

Every Python process under `sysmon run` imports this module, so it imports nothing else until a hook runs.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_PACKAGE_INIT_PATH = os.path.join(_PACKAGE_DIRECTORY, "__init__.py")
_PYTORCH_INTEGRATION = "sysmon.instrumentation.pytorch.installation"
# For each framework module, the sysmon module whose `attach` runs after it has been imported.
_INTEGRATIONS = {
    "torch": _PYTORCH_INTEGRATION,
    "accelerate.accelerator": _PYTORCH_INTEGRATION,
    "accelerate.data_loader": _PYTORCH_INTEGRATION,
    "deepspeed.runtime.engine": _PYTORCH_INTEGRATION,
    "safetensors.torch": _PYTORCH_INTEGRATION,
    "torch.distributed.checkpoint.state_dict_saver": _PYTORCH_INTEGRATION,
    "transformers.modeling_utils": _PYTORCH_INTEGRATION,
    "lightning.pytorch": "sysmon.integrations.lightning",
    "pytorch_lightning": "sysmon.integrations.pytorch_lightning",
    "transformers.trainer": "sysmon.integrations.transformers",
    "keras": "sysmon.integrations.keras",
}
# For each framework, a method that is called only for training: the path to its class, and its name.
_TRAINING_METHODS = {"torch": ("optim.Optimizer", "_patch_step_function"), "keras": ("Model", "fit")}

# The launcher's package, which is absent from `sys.modules` if the script has its own `sysmon` module.
_launcher_package: "ModuleType | None" = None


def install_hooks() -> None:
    sys.meta_path[:0] = [_PostImportHook(), _PackageFinder()]


class _PackageFinder:
    """Resolves `sysmon` to the launcher's package, without adding its site-packages to `sys.path`.

    Submodules are found through the package's `__path__`, so they all have the launcher's version.
    """

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "sysmon":
            return None
        local_spec = _find_spec_after(self, name, path, target)
        # Another installation's `sysmon` command needs the version that matches its dependencies.
        if local_spec and local_spec.origin and _is_sysmon_command():
            return local_spec
        if local_spec and _is_unrelated_module(local_spec):
            return local_spec
        return _create_package_spec()


class _PostImportHook:
    """Makes the loader of a framework module call `_attach_framework` after it executes the module."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _INTEGRATIONS or _is_attach_disabled():
            return None
        spec = _find_spec_after(self, name, path, target)
        loader: Any = spec.loader if spec else None
        if hasattr(loader, "exec_module") and hasattr(loader, "__dict__"):
            original_exec_module = loader.exec_module

            def execute_and_attach(module: "ModuleType") -> None:
                loader.exec_module = original_exec_module
                original_exec_module(module)
                _attach_framework(name)

            loader.exec_module = execute_and_attach
        return spec


def _find_spec_after(
    current_finder: "Any", name: str, path: "Sequence[str] | None", target: "ModuleType | None"
) -> "ModuleSpec | None":
    """Return the spec that the finders after `current_finder` in `sys.meta_path` give for `name`."""
    for finder in sys.meta_path[sys.meta_path.index(current_finder) + 1 :]:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
            return spec
    return None


def _is_sysmon_command() -> bool:
    """Return whether this process is `sysmon ...` or `python -m sysmon ...`."""
    if sys.argv[:1] == ["-m"]:  # Its value while Python imports the package.
        return sys.orig_argv[-len(sys.argv) :][:1] == ["sysmon"]
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "sysmon"


def _is_unrelated_module(spec: "ModuleSpec") -> bool:
    """Return whether `spec` is Python code named `sysmon` that is not a version of this package."""
    directories = list(spec.submodule_search_locations or ())
    if spec.origin:
        return not any(os.path.isfile(os.path.join(path, "client", "run.py")) for path in directories)
    # Any directory named `sysmon`, such as one for recordings, is a namespace package.
    from glob import glob

    return any(glob("*.py", root_dir=directory) for directory in directories)


def _create_package_spec() -> "ModuleSpec":
    from importlib.util import spec_from_file_location

    spec = spec_from_file_location("sysmon", _PACKAGE_INIT_PATH)
    assert spec is not None
    return spec


def _is_attach_disabled() -> bool:
    return os.environ.get("SYSMON_ATTACH") == "0"


def _attach_framework(framework: str) -> None:
    module_name = _INTEGRATIONS[framework]
    # If the integration is being imported already, the script is about to add the callback itself.
    is_importing = module_name in sys.modules and not hasattr(sys.modules[module_name], "attach")
    if _is_attach_disabled() or is_importing:
        return
    try:
        _call_attach(module_name)
    except Exception as error:
        message = f"cannot instrument {framework}, so only resource usage is recorded: {error!r}"
        if os.environ.get("SYSMON_LOG_LEVEL") == "DEBUG":
            from traceback import format_exc

            message += "\n" + format_exc().rstrip()
        if framework in _TRAINING_METHODS:
            _warn_when_training(framework, message)
        elif module_name != _PYTORCH_INTEGRATION:
            _warn_once(message)


def _call_attach(module_name: str) -> None:
    """Call `attach` in a sysmon module, and leave the name `sysmon` to the script's own module, if any."""
    from importlib.util import find_spec, module_from_spec

    global _launcher_package
    script_module = sys.modules.get("sysmon")
    script_spec = getattr(script_module, "__spec__", None) if script_module else find_spec("sysmon")
    is_shadowed = script_spec is None or script_spec.origin != _PACKAGE_INIT_PATH
    if _launcher_package is None and is_shadowed:
        spec = _create_package_spec()
        assert spec.loader is not None
        _launcher_package = module_from_spec(spec)
        spec.loader.exec_module(_launcher_package)
    elif _launcher_package is None:
        _launcher_package = __import__("sysmon")
    sys.modules["sysmon"] = _launcher_package
    try:
        __import__(module_name, fromlist=["attach"]).attach()
    finally:
        if script_module:
            sys.modules["sysmon"] = script_module
        elif is_shadowed:
            del sys.modules["sysmon"]


def _warn_when_training(framework: str, message: str) -> None:
    """Defer a warning until training starts: a process that only imports `framework` must stay silent."""
    from operator import attrgetter

    class_path, method_name = _TRAINING_METHODS[framework]
    try:
        owner = attrgetter(class_path)(sys.modules[framework])
        original_method = getattr(owner, method_name)
    except AttributeError:
        return

    def warn_and_call(*arguments: "Any", **options: "Any") -> "Any":
        setattr(owner, method_name, original_method)
        _warn_once(message)
        return original_method(*arguments, **options)

    setattr(owner, method_name, warn_and_call)


def _warn_once(message: str) -> None:
    if not _is_attach_disabled():
        os.environ["SYSMON_ATTACH"] = "0"  # Child processes would repeat the warning.
        sys.stderr.write(f"sysmon: {message}\n")
