"""The callback for Lightning, without its base class, which differs between the two import names."""

from time import monotonic
from typing import Any

from sysmon.instrumentation.adapter import FrameworkAdapter, guard_hook
from sysmon.instrumentation.batch_size import count_samples
from sysmon.instrumentation.context import context
from sysmon.instrumentation.patching import patch_checkpoint
from sysmon.instrumentation.pytorch.installation import install_patches
from sysmon.instrumentation.pytorch.loss import hide_from_overrides, is_scalar, read_value
from sysmon.protocol.event_names import EPOCH_GROUP


class LightningCallbackMixin(FrameworkAdapter):
    """Metrics come from Lightning's private tables: its public ones may wait for the GPU or other ranks."""

    _step_samples: int | None = None  # Of the batches since the last step.
    _batch_samples: int | None = None
    _idle_start_time = 0.0
    _previous_metrics: dict[str, Any] | None = None  # Lightning's metrics before it sums up a phase.

    @guard_hook
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        install_patches()
        for trainer_class in type(trainer).__mro__:  # A callback is not told when a checkpoint is written.
            patch_checkpoint(trainer_class, "save_checkpoint")
        self.activate()

    @guard_hook
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.deactivate()

    @guard_hook
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._previous_metrics = None
        self.deactivate()
        self.reporter.abort(exception)

    @guard_hook
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
        plan = {"epochs": epochs, "last_epoch": epochs and epochs - 1, "last_step": trainer.max_steps}
        self.reporter.begin_training(trainer.current_epoch, trainer.global_step, **plan)
        self.discard_waits()

    @guard_hook
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._log_phase_metrics(trainer, "train")
        self._enter_training(trainer, 0)

    @guard_hook
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self.reporter.phase != "train":  # After a validation, or on resuming in mid-epoch.
            self._enter_training(trainer, batch_idx)
        self._begin_batch(batch, batch_idx)

    # These three can't fail, so they do without the guard and its cost.

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if context.thread.adapter is self:
            self.reporter.add_timing("forward_pass")

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if context.thread.adapter is self:
            self.reporter.add_timing("backward_pass")

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if context.thread.adapter is self:
            self.reporter.add_timing("gradient_calculation")

    @guard_hook
    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loop = trainer.fit_loop.epoch_loop
        if not self._report_step_metrics(loop._results) and type(outputs) is dict and "loss" in outputs:
            self._add_returned_loss(outputs["loss"], trainer.accumulate_grad_batches)
        if (step := loop.global_step) != self.reporter.step:
            self.reporter.step = step
            samples = self._step_samples
            self._step_samples = None
            self.reporter.add_step(samples)
        self._idle_start_time = monotonic()

    @guard_hook
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """The epoch itself stays open for the checkpoint that follows."""
        self.reporter.exit_phase()
        self._previous_metrics = dict(trainer._logger_connector._callback_metrics)

    @guard_hook
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_phase_metrics(trainer, "train")
        self.reporter.end_epoch()

    @guard_hook
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._enter_evaluation(trainer, "validate", trainer.num_val_batches)

    @guard_hook
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._enter_evaluation(trainer, "test", trainer.num_test_batches)

    @guard_hook
    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._enter_evaluation(trainer, "predict", trainer.num_predict_batches)

    @guard_hook
    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.reporter.phase:
            self._begin_batch(batch, batch_idx, evaluating=True)

    @guard_hook
    def on_validation_batch_end(self, trainer: Any, *_: object, **__: object) -> None:
        if self.reporter.phase:
            self._report_step_metrics(trainer._results or {})
            self.reporter.add_step(self._batch_samples)
            self._idle_start_time = monotonic()

    @guard_hook
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_phase_metrics(trainer, self.reporter.phase)
        self.reporter.exit_phase()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def _enter_training(self, trainer: Any, batch: int) -> None:
        self._idle_start_time = start_time = self.get_wait_start_time()
        self.reporter.begin_epoch(trainer.current_epoch, start_time)
        self.reporter.enter_phase("train", start_time, batch=batch, batches=trainer.num_training_batches)

    def _enter_evaluation(self, trainer: Any, phase: str, batches: Any) -> None:
        self._idle_start_time = start_time = self.get_wait_start_time()
        self.reporter.enter_phase(
            phase, start_time, batch=0, batches=sum(batches) if isinstance(batches, list) else batches
        )
        self._previous_metrics = dict(trainer._logger_connector._callback_metrics)

    def _begin_batch(self, batch: Any, index: int, *, evaluating: bool = False) -> None:
        if not index and self._waits and not evaluating:
            self.reporter.begin_step(self.get_wait_start_time())
        if not self.report_waits():
            self.reporter.add_data_wait(monotonic() - self._idle_start_time, is_first=not index)
        self._batch_samples = samples = count_samples(batch)
        if samples is not None and not evaluating:
            self._step_samples = (self._step_samples or 0) + samples

    def _add_returned_loss(self, loss: Any, accumulation_count: int) -> None:
        """Lightning has divided the loss that `training_step` returned by `accumulation_count`."""
        if is_scalar(loss):
            self.reporter.add_scalar("loss", read_value(loss), self._batch_samples, accumulation_count)

    def _report_step_metrics(self, results: Any) -> bool:
        """Pass on what the module logged for this batch. Returns whether any of it is called `loss`."""
        has_loss = False
        for result in results.values():
            meta = result.meta
            if meta.dataloader_idx != results.dataloader_idx:  # The last value of an earlier loader.
                continue
            if meta.on_step and is_scalar(value := result._forward_cache) and not result.has_reset:
                self.reporter.add_scalar(meta.name, read_value(value), self._batch_samples, 1)
                has_loss |= meta.name == "loss"
        return has_loss

    def _log_phase_metrics(self, trainer: Any, phase: str | None) -> None:
        previous_metrics = self._previous_metrics
        self._previous_metrics = None
        if previous_metrics is not None:
            current_metrics = trainer._logger_connector._callback_metrics
            metrics = {
                name: value
                for name, value in current_metrics.items()
                if value is not previous_metrics.get(name)
            }
            duplicate_names = {f"{name}_epoch" for name in metrics}
            row = {name: value for name, value in metrics.items() if name not in duplicate_names}
            with hide_from_overrides():
                self.reporter.log_row(row, EPOCH_GROUP, phase)
