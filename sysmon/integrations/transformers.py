"""The adapter for the `Trainer` of Hugging Face transformers."""

from typing import Any

from transformers.trainer import Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from sysmon.client.timed_loader import get_loader_totals
from sysmon.instrumentation.adapter import FrameworkAdapter, guard_hook
from sysmon.instrumentation.context import context
from sysmon.instrumentation.identity_map import IdentityMap
from sysmon.instrumentation.patching import (
    EndCallback,
    Function,
    bracket_calls,
    patch_attribute,
    patch_checkpoint,
)
from sysmon.instrumentation.pytorch.installation import install_patches
from sysmon.instrumentation.pytorch.loader_iteration import has_length
from sysmon.protocol.event_names import EPOCH_GROUP

# Totals of the whole training, and timings that sysmon measures itself.
_OMITTED_NAMES = ("epoch", "total_flos", "train_loss")
_OMITTED_SUFFIXES = ("_runtime", "_samples_per_second", "_steps_per_second", "_preparation_time")


class SysmonCallback(FrameworkAdapter, TrainerCallback):  # type: ignore[misc]
    """Records a run: `Trainer(..., callbacks=[SysmonCallback("bert")])`. A step is one optimizer update."""

    _next_epoch = 0
    _skipped_batch_count = 0  # The batches of the first epoch that a resumed training has already done.
    _is_training = False
    _reported_loader: Any = None  # The evaluation loader whose length was reported.

    @guard_hook
    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _patch_trainer()

    @guard_hook
    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        _patch_trainer()
        self.activate()
        self._is_training = True
        completed_epochs = state.epoch or 0  # Fractional after resuming from a checkpoint within an epoch.
        self._next_epoch = int(completed_epochs)
        self._has_loader_length = has_length(train_dataloader)
        self._batch_count: int | None = get_loader_totals(train_dataloader).get("batches")
        self._skipped_batch_count = round(completed_epochs % 1 * (self._batch_count or 0))
        epochs = state.num_train_epochs if self._has_loader_length else None
        last_epoch = epochs - 1 if epochs else epochs
        self.reporter.begin_training(
            self._next_epoch,
            state.global_step,
            epochs=epochs,
            last_epoch=last_epoch,
            last_step=state.max_steps,
        )

    @guard_hook
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The first iteration over a stream may never end, so it counts as an epoch only once it has ended.
        if self._has_loader_length or self.reporter.epoch is not None:
            self.reporter.begin_epoch(self._next_epoch)
        self.reporter.enter_phase("train", batch=self._skipped_batch_count, batches=self._batch_count)
        self._next_epoch += 1
        self._skipped_batch_count = 0

    @guard_hook
    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.reporter.phase != "train":
            self.reporter.enter_phase("train", self.get_wait_start_time())
        self.report_waits()

    @guard_hook
    def on_backward_start(self, loss: Any) -> None:
        self.reporter.add_timing("forward_pass")

    @guard_hook
    def on_backward_end(self) -> None:
        self.reporter.add_timing("backward_pass")

    @guard_hook
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reporter.add_timing("gradient_calculation")

    @guard_hook
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reporter.step = state.global_step
        self.reporter.add_step(self.pop_samples())

    @guard_hook
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """End the phase. The epoch stays open, so that it includes the evaluation and the checkpoint."""
        if self.reporter.epoch is None and not control.should_training_stop:
            self.reporter.epoch = self.reporter.last_epoch = self._next_epoch - 1
        self.reporter.exit_phase()

    @guard_hook
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = False
        self.reporter.end_epoch()
        self.deactivate()

    @guard_hook
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        row = _select_metrics(logs)
        if self.reporter.phase == "validate":
            self.reporter.log_row(row, EPOCH_GROUP)
        elif self._is_training:
            self.reporter.log_row(row, "train", "train")

    @guard_hook
    def on_prediction_step(self, args: Any, state: Any, control: Any, eval_dataloader: Any, **_: Any) -> None:
        if self._reported_loader is not eval_dataloader and self.reporter.phase:
            self._reported_loader = eval_dataloader
            batch_count = get_loader_totals(eval_dataloader).get("batches")
            self.reporter.enter_phase(self.reporter.phase, batch=0, batches=batch_count)
        self.report_waits()
        self.reporter.add_step(self.pop_samples())

    @guard_hook
    def on_predict(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        self.reporter.log_row(_select_metrics(metrics), EPOCH_GROUP)

    @guard_hook
    def begin_evaluation(self, phase: str) -> None:
        self._training_samples = self.pop_samples()  # A callback may evaluate in the middle of a step.
        self.activate()
        self.reporter.enter_phase(phase)

    @guard_hook
    def end_evaluation(self, error: BaseException | None) -> None:
        self.reporter.exit_phase(error)
        self._reported_loader = None
        self._fetched_samples = self._training_samples
        if not self._is_training:
            self.deactivate()


_automatic_callbacks: IdentityMap[SysmonCallback] = IdentityMap()  # By `CallbackHandler`.


def _select_metrics(logs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in logs.items()
        if name not in _OMITTED_NAMES and not str(name).endswith(_OMITTED_SUFFIXES)
    }


def _find_callback(handler: Any) -> SysmonCallback | None:
    """Return the last `SysmonCallback` that the script added to `handler`, or else the automatic one."""
    for callback in reversed(handler.callbacks):
        if isinstance(callback, SysmonCallback):
            return callback
    return _automatic_callbacks.get(handler)


def _patch_evaluation(method_name: str, phase: str) -> None:
    def begin_evaluation(trainer: Any, *_: object, **__: object) -> EndCallback | None:
        callback = _find_callback(trainer.callback_handler)
        if not callback or callback.reporter.phase == phase:
            return None
        callback.begin_evaluation(phase)
        return callback.end_evaluation

    patch_attribute(Trainer, method_name, lambda method: bracket_calls(method, begin_evaluation))


def _patch_trainer() -> None:
    """Patch evaluations and checkpoints, since `Trainer` notifies callbacks only after they have ended."""
    install_patches()
    _patch_evaluation("evaluate", "validate")
    _patch_evaluation("predict", "predict")
    patch_checkpoint(Trainer, "save_model")
    patch_checkpoint(Trainer, "_save_checkpoint")


def _wrap_call_event(original: Function) -> Function:
    def call_event(handler: Any, event: str, args: Any, state: Any, control: Any, **options: Any) -> Any:
        control = original(handler, event, args, state, control, **options)
        if not _automatic_callbacks.get(handler) and not context.is_auto_attach_disabled:
            _automatic_callbacks.set(handler, SysmonCallback(automatic=True))
        if hook := getattr(_automatic_callbacks.get(handler), event, None):
            hook(
                args,
                state,
                control,
                train_dataloader=handler.train_dataloader,
                eval_dataloader=handler.eval_dataloader,
                **options,
            )
        return control

    return call_event


def attach() -> None:
    """Instrument every `Trainer`. `sysmon run` calls this when the script imports transformers' trainer.

    The callback is kept outside the trainer, so that its callback list and pickle are unchanged.
    """
    _patch_trainer()
    patch_attribute(CallbackHandler, "call_event", _wrap_call_event)
