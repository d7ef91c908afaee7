"""The context manager that `Run.epoch` and `Run.phase` return."""

from types import TracebackType
from typing import Literal

from sysmon.client.event_sender import EventSender
from sysmon.client.exception_info import describe_exception


class SpanContext:
    """Sends the start and the end of an epoch or a phase. `value` is its number or name."""

    def __init__(self, sender: EventSender, kind: Literal["epoch", "phase"], value: int | str | None) -> None:
        self._sender = sender
        self._kind = kind
        self._value = value
        self._fork_count: int | None = None  # The sender's, when the block was entered.

    def __del__(self) -> None:
        if self._fork_count is None:
            call = f"run.{self._kind}(...)"
            self._sender.logger.warn_once(
                "span", f"{call} has no effect outside a `with` statement: write `with {call}:`"
            )

    def __enter__(self) -> None:
        self._fork_count = self._sender.fork_count
        self._sender.send_event({"event": f"{self._kind}_start", self._kind: self._value})

    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # A forked child that exits also unwinds its parent's blocks, and must not end them.
        if self._fork_count == self._sender.fork_count:
            message = {"event": f"{self._kind}_end", self._kind: self._value}
            self._sender.send_event(message if error is None else message | describe_exception(error))
