"""Detects where one launch ends and the next starts, in a log that several launches appended to."""

from typing import NamedTuple

from sysmon.trainer_logs.line_parser import LogEntry

# Ranks log the same row within this time. A relaunch needs longer to import its framework and reach it.
_MAX_DUPLICATE_DELAY_SECONDS = 5
# A test that follows training in the same process only has to build a model and load a checkpoint.
# Exceeding this merely lists the test as a run of its own.
_MAX_TEST_DELAY_SECONDS = 60
_END_OF_EPOCH_BATCH_INDEX = 2**53  # A batch index beyond any real one.


class _TrainPosition(NamedTuple):
    epoch: int
    batch: int


class LaunchProgress:
    """The position of one launch.

    `delay` is the number of seconds since the launch's last row, or None if the log has no timestamps.
    """

    def __init__(self) -> None:
        self._last_entry: LogEntry | None = None
        self._epoch: int | None = None
        self._epoch_count: int | None = None
        self._train_position: _TrainPosition | None = None  # Of the last training row.
        self._is_mid_epoch = False  # More training rows are expected in the current epoch.
        self._is_last_epoch_trained = False
        self._closed_phases: set[str] = set()  # In this epoch, since the last training row.

    @property
    def is_finished(self) -> bool:
        """Whether the last epoch was trained to its end or, without training, the test was completed."""
        if self._train_position:
            return self._is_last_epoch_trained
        return self._last_entry is not None and self._last_entry.is_test and self._last_entry.is_summary

    def is_duplicate(self, entry: LogEntry, delay: float | None) -> bool:
        """Return whether `entry` is another rank's copy of the last row."""
        if not self._last_entry or not self._is_repeated_position(entry):
            return False
        is_identical = _format_without_timestamp(entry) == _format_without_timestamp(self._last_entry)
        if delay is None:
            return is_identical
        return abs(delay) <= _MAX_DUPLICATE_DELAY_SECONDS and (is_identical or not entry.is_summary)

    def is_relaunch(self, entry: LogEntry, delay: float | None) -> bool:
        """Return whether `entry`, which is not a duplicate, cannot belong to this launch."""
        if not self._last_entry:
            return False
        if entry.epoch_count and self._epoch_count and entry.epoch_count != self._epoch_count:
            return True
        if entry.is_summary and self._is_repeated_position(entry):
            # Without a delay, it is a second summary of the same phase.
            return delay is not None and abs(delay) > _MAX_DUPLICATE_DELAY_SECONDS
        if entry.phase != "train":
            return self._is_evaluation_relaunch(entry, self._last_entry, delay)
        if self._train_position:
            return self._get_train_position(entry) <= self._train_position
        # A log may also start at the test between two epochs.
        return self._last_entry.is_test and (self._epoch is None or (entry.epoch or 0) <= self._epoch)

    def add_entry(self, entry: LogEntry, step_count: int) -> None:
        """Advance to `entry`, which represents `step_count` steps."""
        if entry.phase == "train" or entry.epoch not in (None, self._epoch):
            self._closed_phases.clear()
        if entry.phase == "train":
            self._train_position = self._get_train_position(entry)
            next_batch = (entry.batch or 0) + step_count
            self._is_mid_epoch = not entry.is_summary and next_batch <= (entry.batch_count or 0)
        elif entry.is_summary:
            self._closed_phases.add(entry.phase)
        self._epoch = self._epoch if entry.epoch is None else entry.epoch
        self._epoch_count = self._epoch_count or entry.epoch_count
        self._last_entry = entry
        # Without a `train_epoch` row, the last batch or the evaluation that follows marks the end.
        ends_training = entry.is_summary or entry.phase != "train" or entry.batch == entry.batch_count
        if self._train_position and self._train_position.epoch == self._epoch_count:
            self._is_last_epoch_trained = ends_training and not self._is_mid_epoch

    def _is_evaluation_relaunch(self, entry: LogEntry, previous: LogEntry, delay: float | None) -> bool:
        if entry.epoch is not None and self._epoch is not None and entry.epoch != self._epoch:
            return entry.epoch < self._epoch
        if entry.phase in self._closed_phases:
            return True
        if entry.phase == previous.phase:
            return entry.batch is not None and entry.batch <= (previous.batch or 0)
        if not entry.is_test or not self._train_position:
            return False
        if self._is_mid_epoch:
            return True
        if entry.epoch is None and self._epoch is not None:  # SlowFast's test rows have no epoch.
            test_seconds = (entry.batch or 0) * (entry.step_seconds or 0)
            return delay is None or delay - test_seconds > _MAX_TEST_DELAY_SECONDS
        return False

    def _is_repeated_position(self, entry: LogEntry) -> bool:
        previous = self._last_entry
        return previous is not None and all(
            getattr(entry, name) == getattr(previous, name)
            for name in ("phase", "is_summary", "epoch", "batch")
        )

    def _get_train_position(self, entry: LogEntry) -> _TrainPosition:
        epoch = (self._epoch or 0) if entry.epoch is None else entry.epoch
        if not entry.is_summary:
            return _TrainPosition(epoch, entry.batch or 0)
        if entry.epoch is not None:
            return _TrainPosition(epoch, _END_OF_EPOCH_BATCH_INDEX)
        # A summary without an epoch has no position of its own, and directly follows the last training row.
        last_batch = self._train_position.batch if self._train_position else 0
        return _TrainPosition(epoch, last_batch + 1)


def _format_without_timestamp(entry: LogEntry) -> str:
    """Return text by which to compare entries. Tuples with a NaN metric would never be equal."""
    return repr(entry._replace(timestamp_fields=None))
