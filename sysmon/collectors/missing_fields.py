"""The reasons for null fields."""

from sysmon.collectors.debug_log import TracebackLogger
from sysmon.errors import describe_error
from sysmon.protocol.json_values import to_json_text


class MissingFields:
    """Stores the first reason for each null field. `drain_reasons` returns each reason once."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        self.denied_fields: set[str] = set()  # The fields whose reason is a permission error.
        self._pending_reasons: dict[str, str] = {}
        self._traceback_logger = TracebackLogger()

    def add_reason(self, field: str, cause: str | Exception, *, is_denied: bool = False) -> None:
        """`is_denied` marks a permission error that isn't passed as a `PermissionError`."""
        if isinstance(cause, Exception):
            self._traceback_logger.log_once(field, cause)
        if field in self.reasons:
            return
        reason = to_json_text(cause if isinstance(cause, str) else describe_error(cause))
        self.reasons[field] = reason
        self._pending_reasons[field] = reason
        if is_denied or isinstance(cause, PermissionError):
            self.denied_fields.add(field)

    def drain_reasons(self) -> dict[str, str]:
        """Return the reasons that were added since the previous call, by field."""
        reasons, self._pending_reasons = self._pending_reasons, {}
        return reasons
