"""The trainer's API."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from types import TracebackType
from typing import Any, TypeVar

from sysmon.client import conversion, distributed
from sysmon.client.config_redaction import redact_config
from sysmon.client.deferred_scalar import DeferredScalar
from sysmon.client.event_sender import EventSender
from sysmon.client.exit_status import describe_termination
from sysmon.client.once_logger import is_from_signal_handler
from sysmon.client.row_buffer import read_row
from sysmon.client.run_registry import RunRegistry
from sysmon.client.span_context import SpanContext
from sysmon.client.timed_loader import TimedLoader
from sysmon.errors import describe_error, format_missing_extra
from sysmon.protocol.event_names import BOUNDARY_EVENTS, COUNTED_EVENTS, EPOCH_GROUP
from sysmon.protocol.json_values import JsonObject, to_json_number, to_json_text
from sysmon.protocol.limits import MAX_INTEGER, MAX_NAME_COUNT, MAX_NAME_LENGTH

_MAX_RUN_COPIES = 16  # Each holds a connection, and a pool's worker may unpickle many runs.

T = TypeVar("T")


class Run:
    """One training run. No method raises, and none waits for the daemon unless its docstring says so.

    >>> with Run("resnet50", epochs=90) as run:
    ...     for epoch in range(90):
    ...         with run.epoch(epoch), run.phase("train"):
    ...             for x, y in run.batches(loader):
    ...                 run.step({"loss": train_step(x, y)}, samples=len(x))

    A copy that reaches another process, by fork or pickle, can send events but never ends the run.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        epochs: int | None = None,
        config: object = None,
        rank: int | None = None,
        socket: str | os.PathLike[str] | None = None,
    ) -> None:
        """Start the run. The name defaults to the script's, and the rank to the launcher's variable."""
        name = conversion.convert_name(_get_script_name() if name is None else name)
        rank_info = distributed.detect_rank(os.environ)
        identity: JsonObject = {
            "run": name,
            "run_id": distributed.create_run_id(rank_info, name),
            "pid": os.getpid(),
        }
        socket_path = None if socket is None else os.path.abspath(socket)
        self._attach_sender(EventSender(identity, socket_path, is_copy=False))
        logger = self._sender.logger
        if rank is None:
            rank = rank_info.rank or 0
        identity |= {
            "rank": conversion.convert_integer(rank, "rank", logger),
            "world_size": rank_info.world_size,
            "slurm_job_id": distributed.get_slurm_job_id(os.environ),
            "epochs": conversion.convert_integer(epochs, "epochs", logger),
            "config": redact_config(config, logger),
        }
        self._sender.send_event({"event": "run_start", **identity})

    def epoch(self, epoch: int) -> SpanContext:
        """`with run.epoch(3):` marks an epoch."""
        if type(epoch) is int and 0 <= epoch <= MAX_INTEGER:
            return SpanContext(self._sender, "epoch", epoch)
        converted_epoch = conversion.convert_integer(epoch, "epoch", self._sender.logger)
        return SpanContext(self._sender, "epoch", converted_epoch)

    def phase(self, phase: str) -> SpanContext:
        """`with run.phase("train"):` marks a phase. Phases may nest."""
        is_valid = type(phase) is str and phase.isascii() and 0 < len(phase) <= MAX_NAME_LENGTH
        return SpanContext(self._sender, "phase", phase if is_valid else conversion.convert_name(phase))

    def step(
        self, metrics: Mapping[str, Any] | None = None, samples: int | None = None, step: int | None = None
    ) -> None:
        """Count a finished step. Steps are numbered from 1 unless `step` gives the trainer's own number."""
        now = monotonic()
        if samples is not None and (type(samples) is not int or not 0 <= samples <= MAX_INTEGER):
            samples = conversion.convert_count(samples, "samples", self._sender.logger)
        if step is not None and (type(step) is not int or not 0 <= step <= MAX_INTEGER):
            step = conversion.convert_integer(step, "step", self._sender.logger)
        if type(metrics) is dict:
            for key in metrics:
                if type(value := metrics[key]) is float:
                    self._metrics.extend((key, value, samples))
                else:
                    self._sender.buffer.add_metrics({key: value}, samples)
        elif metrics is not None:
            self._sender.buffer.add_metrics(metrics, samples)
        self._steps.extend((now, samples, step))
        if now >= self._sender.step_deadline:
            self._sender.send_steps()

    def batches(self, loader: Iterable[T]) -> TimedLoader[T]:
        """`for batch in run.batches(loader):` times the wait for each batch, and reports the batch count."""
        return TimedLoader(loader, self._sender)

    def log(self, row: Mapping[str, Any], group: str | None = None) -> None:
        """Write `row` as one `metrics` record, without averaging."""
        if metrics := conversion.flatten_metrics(row, self._sender.logger):
            self._sender.send_row(metrics, None if group is None else conversion.convert_name(group))

    def save_arrays(self, arrays: Mapping[str, Any], path: str | os.PathLike[str] = "ws.h5") -> bool:
        """Write arrays or tensors to this epoch's group of an HDF5 file. Return whether all were saved."""
        from sysmon.client.hdf5_writer import write_hdf5_arrays

        sender = self._sender
        epoch = sender.get_position().epoch
        group = "no_epoch" if epoch is None else f"epoch_{epoch}"
        if rank := sender.identity["rank"]:
            group += f"/rank_{rank}"
        try:
            absolute_path = os.path.abspath(path)
            names = write_hdf5_arrays(absolute_path, group, arrays, sender.logger)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            cause = format_missing_extra("hdf5") if isinstance(error, ImportError) else describe_error(error)
            sender.logger.warn_once("arrays", f"cannot save arrays: {cause}")
            return False
        saved_arrays = {"file": to_json_text(absolute_path), "group": group, "names": names[:MAX_NAME_COUNT]}
        sender.send_event({"event": "save_arrays", "arrays": saved_arrays})
        return len(names) == len(arrays)

    def emit(
        self,
        event: str,
        *,
        epoch: int | None = None,
        phase: str | None = None,
        step: int | None = None,
        samples: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        seconds: float | None = None,
        wait: bool = False,
    ) -> bool:
        """Send any event. With `wait`, return once its record is in the file (True) or after a second."""
        sender = self._sender
        event = conversion.convert_name(event)
        if event in ("run_start", "run_end") and metrics is not None:
            self.log(metrics, EPOCH_GROUP)
        if event == "run_end":
            return self._close(None) and wait
        tags = self._convert_tags(epoch, phase, step)
        samples = conversion.convert_count(samples, "samples", sender.logger)
        seconds = conversion.convert_duration(seconds, sender.logger)
        if event == "run_start":  # The constructor has sent it already.
            return sender.send_event({"event": "tally", **tags}, wait=wait)
        if event not in COUNTED_EVENTS:
            amounts = {"samples": samples, "seconds": seconds}
            tags |= {key: value for key, value in amounts.items() if value is not None}
            if metrics is None:
                return sender.send_event({"event": event, **tags}, wait=wait)
            return self._emit_with_metrics({"event": event, **tags}, metrics, wait=wait)
        if tags and self._changes_position(tags):
            sender.send_event({"event": "tally", **tags})
        if metrics is not None:
            sender.buffer.add_metrics(metrics, samples)
        if event == "step":
            sender.add_step(monotonic(), samples, tags.get("step"), seconds)
        else:
            sender.add_timing(event, seconds)
        return wait and sender.send_event({"event": "tally"}, wait=True)

    def close(self, error: BaseException | None = None) -> None:
        """End the run, as failed if `error` is given. Waits 2 s at most, or 30 s while a backlog is read."""
        self._close(error)

    @property
    def dropped(self) -> int:
        """The number of events that were discarded because no daemon read them."""
        return self._sender.connection.dropped_count

    def __enter__(self) -> Run:
        return self

    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(error)

    def __reduce__(self) -> tuple[Callable[..., Run], tuple[JsonObject, str | None]]:
        return _unpickle, (self._sender.identity, self._sender.socket_path)

    def _attach_sender(self, sender: EventSender) -> None:
        self._sender = sender
        # `step` writes these directly, because a call would double its cost.
        self._steps = sender.buffer.steps
        self._metrics = sender.buffer.metrics
        registry.add_run(self, sender)

    def _close(self, error: BaseException | None) -> bool:
        """Return whether this call ended the run and the daemon acknowledged it."""
        sender = self._sender
        if not registry.remove_run(self, sender.identity["run_id"], error):
            return False
        return sender.close({"event": "run_end", **describe_termination(error)}) and not sender.is_copy

    def _changes_position(self, tags: JsonObject) -> bool:
        position = self._sender.get_position()
        is_same_epoch = tags.get("epoch", position.epoch) == position.epoch
        is_same_phase = tags.get("phase", position.phase) == position.phase
        return not (is_same_epoch and is_same_phase)

    def _convert_tags(self, epoch: object, phase: object, step: object) -> JsonObject:
        logger = self._sender.logger
        tags = {
            "epoch": conversion.convert_integer(epoch, "epoch", logger),
            "phase": None if phase is None else conversion.convert_name(phase),
            "step": conversion.convert_integer(step, "step", logger),
        }
        return {key: value for key, value in tags.items() if value is not None}

    def _emit_with_metrics(self, message: JsonObject, metrics: object, *, wait: bool) -> bool:
        """Values on a device can't be part of the event. They follow it once they can be read."""
        sender = self._sender
        event = message["event"]
        deferred: conversion.Metrics = {}
        message["metrics"] = {}
        for key, value in conversion.flatten_metrics(metrics, sender.logger).items():
            if isinstance(value, DeferredScalar):
                deferred[key] = value
            else:
                message["metrics"][sender.buffer.metric_names.get_name(key)] = to_json_number(value)
        if event in ("epoch_end", "phase_end"):  # These may wait for the device.
            message["metrics"] |= read_row(deferred, sender.buffer.metric_names, sender.logger)
            deferred = {}
        is_recorded = sender.send_event(message, wait=wait)
        if deferred and event in BOUNDARY_EVENTS:
            sender.send_row(deferred, EPOCH_GROUP)
        else:
            for key, value in deferred.items():
                sender.add_metric(key, value, message.get("samples"))
        return is_recorded


registry: RunRegistry[Run] = RunRegistry()


def get_event_sender(run: Run) -> EventSender:
    """For the instrumentation. A function, because every public member of `Run` is API."""
    return run._sender  # noqa: SLF001


def _get_script_name() -> str:
    script_name = os.path.basename(sys.argv[0]) if sys.argv else ""
    return script_name if script_name.strip("-c") else "python"


def _unpickle(identity: JsonObject, socket: str | None) -> Run:
    """Pickles store this function's name."""
    if run := registry.open_runs.get(identity["run_id"]):
        return run
    for stale_run in registry.list_copies()[:-_MAX_RUN_COPIES]:
        stale_run.close()
    run = Run.__new__(Run)
    run._attach_sender(EventSender(identity, socket, is_copy=True))  # noqa: SLF001
    return run
