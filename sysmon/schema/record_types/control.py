"""The daemon's replies on its socket, and the `--json` output of `sysmon status` and `sysmon doctor`."""

from typing import Literal, TypeAlias, TypedDict

from sysmon.schema.record_types.run import RankProgress


class ReplyId(TypedDict, total=False):
    """The key of a reply that repeats the request's `id`."""

    id: int


class OkReply(ReplyId):
    """The reply to `ping`, to `measure` and to an event with `wait`, and the base of the other replies."""

    ok: Literal[True]


class ErrorReply(ReplyId):
    """The reply to a line that was rejected or not recorded."""

    ok: Literal[False]
    error: str


class _RequiredTriggersReply(OkReply):
    on: list[str]


class TriggersReply(_RequiredTriggersReply, total=False):
    """The reply to `on`. It is repeated without `takes_entries` when the triggers change."""

    takes_entries: bool


class JournalReply(OkReply):
    """The reply to a journal's descriptor, once the daemon has accepted it."""

    journal: Literal[True]


class JoinResult(TypedDict, total=False):
    """The keys that the tracker provides for the reply to `join`."""

    state_descriptor: int


class JoinReply(OkReply, JoinResult):
    """The reply to `join`."""


class ActiveRun(TypedDict):
    """An entry of the status reply's `runs`."""

    run: str
    run_id: str
    ranks: list[RankProgress]


class StatusReply(OkReply):
    """The reply to `status`."""

    version: str
    pid: int
    started: str
    output: str
    config: str | None
    unapplied: list[str]
    interval_seconds: float
    on: list[str]
    records: int
    problem: str | None
    wrapped: bool
    runs: list[ActiveRun]


ControlReply: TypeAlias = OkReply | ErrorReply | TriggersReply | JournalReply | JoinReply | StatusReply


class StatusDocument(StatusReply):
    """The output of `sysmon status --json`."""

    socket: str


SourceState: TypeAlias = Literal["working", "absent", "denied"]


class DoctorSource(TypedDict):
    """An entry of `sources` in `sysmon doctor --json`."""

    source: str
    state: SourceState
    cause: str | None
    remedy: str | None


class DoctorLimits(TypedDict):
    """The `limits` of `sysmon doctor --json`."""

    cpu_limit_cores: float | None
    memory_limit_bytes: int | None


class _RequiredDoctorDaemon(TypedDict):
    socket: str | None
    tried: list[str]


class DoctorDaemon(_RequiredDoctorDaemon, total=False):
    """The `daemon` of `sysmon doctor --json`. Without a `socket` it has only a `problem`."""

    pid: int | None
    output: str
    problem: str


class DoctorDocument(TypedDict):
    """The output of `sysmon doctor --json`."""

    sources: list[DoctorSource]
    limits: DoctorLimits
    daemon: DoctorDaemon
