"""Observes the libraries that a hand-written PyTorch loop delegates to. Each function patches one module."""

from typing import Any

from sysmon.instrumentation.context import context
from sysmon.instrumentation.patching import Function, patch_attribute, patch_checkpoint
from sysmon.instrumentation.pytorch.dynamo import is_tracing
from sysmon.instrumentation.pytorch.loader_patches import wrap_generator_loader
from sysmon.instrumentation.pytorch.loss import inspect_loss, origins
from sysmon.instrumentation.pytorch.patches import notify_adapter, wrap_scale


def patch_accelerate_loaders(module: Any) -> None:
    for class_name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
        patch_attribute(getattr(module, class_name), "__iter__", wrap_generator_loader)


def patch_accelerator(module: Any) -> None:
    patch_attribute(module.Accelerator, "backward", _wrap_library_backward)
    patch_checkpoint(module.Accelerator, "save_state")
    patch_checkpoint(module.Accelerator, "save_model")


def patch_deepspeed_engine(module: Any) -> None:
    engine_class = module.DeepSpeedEngine
    patch_attribute(engine_class, "backward", _wrap_library_backward)
    patch_attribute(engine_class, "scale", wrap_scale)
    patch_attribute(engine_class, "_take_model_step", _wrap_engine_step)
    patch_checkpoint(engine_class, "save_checkpoint")
    patch_checkpoint(engine_class, "save_16bit_model")


def patch_distributed_checkpoint(module: Any) -> None:
    patch_checkpoint(module, "_save_state_dict" if hasattr(module, "_save_state_dict") else "save_state_dict")
    patch_checkpoint(module, "async_save")


def patch_safetensors(module: Any) -> None:
    patch_checkpoint(module, "save_file")


def patch_pretrained_model(module: Any) -> None:
    patch_checkpoint(module.PreTrainedModel, "save_pretrained")


# For each module, the last name that its patch needs. `boot/sitecustomize.py` lists the same modules.
PATCHES_BY_MODULE = {
    "accelerate.data_loader": ("SkipDataLoader", patch_accelerate_loaders),
    "accelerate.accelerator": ("Accelerator", patch_accelerator),
    "deepspeed.runtime.engine": ("DeepSpeedEngine", patch_deepspeed_engine),
    "torch.distributed.checkpoint.state_dict_saver": ("save_state_dict", patch_distributed_checkpoint),
    "safetensors.torch": ("save_file", patch_safetensors),
    "transformers.modeling_utils": ("PreTrainedModel", patch_pretrained_model),
}


def _wrap_library_backward(original: Function) -> Function:
    def backward(owner: Any, loss: Any, *arguments: Any, **options: Any) -> Any:
        """The library divides and scales `loss` before it starts the backward pass."""
        if is_tracing() or origins.library_loss or not (adapter := context.get_adapter()):
            return original(owner, loss, *arguments, **options)
        try:
            if adapter.reads_loss:
                script_loss = inspect_loss(loss)
                accumulation_count = owner.gradient_accumulation_steps
                if (accumulation_count() if callable(accumulation_count) else accumulation_count) > 1:
                    script_loss = script_loss._replace(divisor=None, is_compiled=False)
                origins.library_loss = script_loss
                context.thread.has_loss_origin = True
        except Exception as error:
            context.handle_failure(error)
        try:
            return original(owner, loss, *arguments, **options)
        finally:
            origins.library_loss = None
            context.thread.has_loss_origin = False

    return backward


def _wrap_engine_step(original: Function) -> Function:
    def take_model_step(engine: Any, *arguments: Any, **options: Any) -> Any:
        """ZeRO steps the optimizer once for each parameter group, and not at all after an overflow."""
        if is_tracing() or not context.get_adapter():
            return original(engine, *arguments, **options)
        notify_adapter("on_optimizer_start")
        context.thread.is_nested = True
        try:
            result = original(engine, *arguments, **options)
        finally:
            context.thread.is_nested = False
        notify_adapter("on_optimizer_end", vars(engine).get("basic_optimizer") or engine)
        return result

    return take_model_step
