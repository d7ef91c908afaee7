"""Queues the rows of `run.log` in order until their device values can be read."""

from collections import deque
from collections.abc import Iterator

from sysmon.client.conversion import Metrics
from sysmon.client.deferred_scalar import DeferredScalar, read_metric
from sysmon.client.metric_names import MetricNames
from sysmon.client.once_logger import OnceLogger
from sysmon.protocol.event_names import LOG_EVENT
from sysmon.protocol.json_values import JsonObject, to_json_number

_MAX_PENDING_ROWS = 10_000  # Above this count, reading blocks, which bounds memory without losing a row.


class RowBuffer:
    def __init__(self, names: MetricNames, logger: OnceLogger) -> None:
        self.pending: deque[tuple[JsonObject, Metrics]] = deque()
        self._names = names
        self._logger = logger

    def add_row(self, message: JsonObject, metrics: Metrics) -> None:
        self.pending.append((message, metrics))

    def drain_messages(self, *, wait: bool, deadline: float | None = None) -> Iterator[JsonObject]:
        """Yield the message of each row that is ready. A row stays queued if reading it is interrupted.

        With `wait`, block for all rows, until the monotonic time `deadline`.
        """
        while self.pending:
            message, metrics = self.pending[0]
            may_block = wait or len(self.pending) > _MAX_PENDING_ROWS
            if not (may_block or _is_row_ready(metrics)):
                break
            row = read_row(metrics, self._names, self._logger, deadline)
            self.pending.popleft()
            yield {"event": LOG_EVENT, **message, "metrics": row}


def _is_row_ready(metrics: Metrics) -> bool:
    return all(value.is_ready() for value in metrics.values() if isinstance(value, DeferredScalar))


def read_row(
    metrics: Metrics, names: MetricNames, logger: OnceLogger, deadline: float | None = None
) -> JsonObject:
    """Return `metrics` as JSON numbers by name. Blocks until their device has computed them."""
    row = {}
    for key, value in metrics.items():
        name = names.get_name(key)
        number = read_metric(name, value, logger, deadline) if isinstance(value, DeferredScalar) else value
        if number is not None:
            row[name] = to_json_number(number)
    return row
