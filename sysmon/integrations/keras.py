"""The adapter for Keras 3, with any backend."""

import sys
from typing import Any, NamedTuple

import keras

from sysmon.instrumentation.adapter import FrameworkAdapter, guard_hook
from sysmon.instrumentation.context import context
from sysmon.instrumentation.identity_map import IdentityMap
from sysmon.instrumentation.patching import Function, patch_attribute, patch_checkpoint
from sysmon.protocol.event_names import EPOCH_GROUP
from sysmon.protocol.limits import MAX_INTEGER

Logs = dict[str, Any] | None


class _LossTotal(NamedTuple):
    """The sum of the losses of an epoch's first `batch_count` batches."""

    batch_count: int = 0
    loss_sum: float = 0.0


class SysmonCallback(FrameworkAdapter, keras.callbacks.Callback):  # type: ignore[misc]
    """Records a Keras run: `model.fit(..., callbacks=[SysmonCallback("resnet50")])`.

    A batch is counted when the next one begins. A synchronous `on_train_batch_end` would make Keras wait
    for the device at every step.
    """

    async_safe = True
    _is_fitting = False
    _has_begun_training = False
    _open_batch_index: int | None = None  # The batch that has begun but is not counted yet.
    _open_batch_samples: int | None = None
    _batch_count: int | None = None  # Of the current phase, if known.
    _running_loss = _LossTotal()  # The latest total from Keras.
    _reported_loss = _LossTotal()  # The part of it that was sent as step metrics.

    @guard_hook
    def on_train_begin(self, logs: Logs = None) -> None:
        self._patch_and_activate()
        self._is_fitting = True
        self._has_begun_training = False

    @guard_hook
    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if not self._has_begun_training:
            self._has_begun_training = True
            epochs = self.params["epochs"]
            self.reporter.begin_training(epoch, self.reporter.step, epochs=epochs, last_epoch=epochs - 1)
        self.reporter.begin_epoch(epoch)
        self._enter_phase("train", self.params["steps"])
        self._running_loss = self._reported_loss = _LossTotal()

    @guard_hook
    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self.reporter.enter_phase("train")
        self._advance_batch(batch)

    @guard_hook
    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        """Keras may call this late and out of order, on another thread. `logs` has the epoch's mean loss."""
        if logs and "loss" in logs:
            batch_count = batch + 1
            total = _LossTotal(batch_count, batch_count * float(logs["loss"]))
            self._running_loss = max(self._running_loss, total)

    @guard_hook
    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """End the phase. The epoch stays open, so that it includes a checkpoint that follows."""
        self._advance_batch(None)
        self.reporter.exit_phase()
        train_metrics = {name: value for name, value in (logs or {}).items() if not name.startswith("val_")}
        self.reporter.log_row(train_metrics, EPOCH_GROUP, "train")

    @guard_hook
    def on_train_end(self, logs: Logs = None) -> None:
        self._is_fitting = False
        self.reporter.end_epoch()
        self.deactivate()

    @guard_hook
    def on_test_begin(self, logs: Logs = None) -> None:
        if self._is_fitting:
            self._advance_batch(None)
            self._enter_phase("validate", getattr(self.model._eval_epoch_iterator, "num_batches", None))
        else:
            self._patch_and_activate()
            self._enter_phase("test", self.params["steps"])

    @guard_hook
    def on_predict_begin(self, logs: Logs = None) -> None:
        self._patch_and_activate()
        self._enter_phase("predict", self.params["steps"])

    @guard_hook
    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._advance_batch(batch)

    @guard_hook
    def on_test_end(self, logs: Logs = None) -> None:
        self._advance_batch(None)
        self.reporter.log_row(logs or {}, EPOCH_GROUP)
        self.reporter.exit_phase()
        if not self._is_fitting:
            self.deactivate()

    on_predict_batch_begin = on_test_batch_begin
    on_predict_end = on_test_end

    def _patch_and_activate(self) -> None:
        patch_checkpoint(keras.Model, "save")
        patch_checkpoint(keras.Model, "save_weights")
        if "torch" in sys.modules:
            from sysmon.instrumentation.pytorch.installation import install_patches

            install_patches()
        self.activate()

    def _enter_phase(self, phase: str, batch_count: int | None) -> None:
        self._batch_count = batch_count
        self._open_batch_index = None
        self._fetched_samples = None
        self.reporter.enter_phase(phase, batch=0, batches=batch_count)

    def _advance_batch(self, batch_index: int | None) -> None:
        """Report the batches before `batch_index`, or the phase's last batches if it is None.

        With `steps_per_execution`, Keras runs several batches between two calls.
        """
        start_index = self._open_batch_index
        self._open_batch_index = batch_index
        if start_index is not None:
            end_index = batch_index or self._get_execution_end_index(start_index)
            step_count = end_index - start_index
            if self.reporter.phase == "train":
                self._report_loss()
                self.reporter.step += step_count
            self.reporter.add_steps(step_count, self._open_batch_samples)
        self.report_waits()
        self._open_batch_samples = self.pop_samples()

    def _get_execution_end_index(self, start_index: int) -> int:
        end_index: int = start_index + self.model.steps_per_execution
        return min(end_index, self._batch_count or MAX_INTEGER)

    def _report_loss(self) -> None:
        """Report the mean loss of the batches that have ended since the previous call."""
        total = self._running_loss  # Read once, since another thread may replace it.
        batch_count = total.batch_count - self._reported_loss.batch_count
        if batch_count > 0:
            loss_sum = total.loss_sum - self._reported_loss.loss_sum
            self.reporter.add_scalar("loss", loss_sum, batch_count, 1 / batch_count)
            self._reported_loss = total


_automatic_callbacks: IdentityMap[SysmonCallback] = IdentityMap()  # By `CallbackList`.


def _wrap_set_params(original: Function) -> Function:
    def set_params(callback_list: Any, params: Any) -> None:
        original(callback_list, params)
        # Keras's own loops pass `steps`. A `CallbackList` without it may serve any purpose in the script.
        if params and "steps" in params and not context.is_auto_attach_disabled:
            callback = SysmonCallback(automatic=True)
            callback.set_model(callback_list.model)
            callback.set_params(params)
            _automatic_callbacks.set(callback_list, callback)

    return set_params


def _patch_hook(method_name: str, hook_name: str) -> None:
    def wrap_hook(original: Function) -> Function:
        def call_hook(callback_list: Any, *arguments: Any, **options: Any) -> Any:
            if callback := _automatic_callbacks.get(callback_list):
                getattr(callback, hook_name)(*arguments, **options)
            return original(callback_list, *arguments, **options)

        return call_hook

    patch_attribute(keras.callbacks.CallbackList, method_name, wrap_hook)


def attach() -> None:
    """Instrument every model. `sysmon run` calls this when the script imports Keras.

    The callback is kept outside the `CallbackList`, which the script's callbacks can inspect.
    """
    if not keras.__version__.startswith("3."):
        return
    list_class = keras.callbacks.CallbackList
    patch_attribute(list_class, "set_params", _wrap_set_params)
    hook_names = [name for name in vars(SysmonCallback) if name.startswith("on_")]
    for hook_name in hook_names:
        # The private method, where there is one, runs in the thread that may wait for the device.
        private_name = f"_{hook_name}"
        _patch_hook(private_name if hasattr(list_class, private_name) else hook_name, hook_name)
