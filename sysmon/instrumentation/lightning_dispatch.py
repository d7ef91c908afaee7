"""Attaches to Lightning's trainers without appearing in their `callbacks`, checkpoints or pickles."""

from typing import Any

from sysmon.instrumentation.context import context
from sysmon.instrumentation.identity_map import IdentityMap
from sysmon.instrumentation.lightning_callback import LightningCallbackMixin
from sysmon.instrumentation.patching import Function, patch_attribute
from sysmon.instrumentation.pytorch.installation import install_patches

_callbacks: IdentityMap[LightningCallbackMixin] = IdentityMap()  # By trainer.


def patch_hook_dispatch(call_module: Any) -> None:
    """`call_module` is Lightning's `trainer.call`."""
    install_patches()
    patch_attribute(call_module, "_call_callback_hooks", _wrap_dispatch)


def _wrap_dispatch(original: Function) -> Function:
    def call_callback_hooks(trainer: Any, hook_name: str, *arguments: Any, **options: Any) -> None:
        if hook_name == "setup" and not context.is_auto_attach_disabled:
            _callbacks.set(trainer, LightningCallbackMixin(automatic=True))
        # Some hooks are dispatched a second time, for the callbacks that monitor a metric.
        if not options.get("monitoring_callbacks") and (
            hook := getattr(_callbacks.get(trainer), hook_name, None)
        ):
            hook_options = {name: value for name, value in options.items() if name != "monitoring_callbacks"}
            hook(trainer, None, *arguments, **hook_options)
        original(trainer, hook_name, *arguments, **options)

    return call_callback_hooks
