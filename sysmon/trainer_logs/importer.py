"""`sysmon import`: converts a complete log to a recording, with the daemon's tracking and analysis."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import orjson

from sysmon.analysis.live_analyzer import LiveAnalyzer
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.process import ProcessTable
from sysmon.errors import SysmonError
from sysmon.schema.event import Event
from sysmon.schema.records import FORMAT_VERSION, VERSION, format_timestamp
from sysmon.store.atomic_output import OutputWriter
from sysmon.store.codec import get_encoder_options
from sysmon.store.discovery import contains_records
from sysmon.store.reader import read
from sysmon.store.rotated_files import list_all_rotated_paths, open_record_file
from sysmon.tracking.peer import Peer
from sysmon.tracking.run_tracker import RunTracker
from sysmon.trainer_logs.event_translator import LogTranslator

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import HeaderRecord, Record

_UNKNOWN_HOST = "unknown"  # A log does not name its host.
_READ_CHUNK_BYTES = 1 << 16


class ImportResult(NamedTuple):
    run_count: int
    row_count: int
    skipped_row_count: int


def import_log(log_path: str, output_path: str, *, force: bool = False) -> ImportResult:
    """Convert `log_path` to the recording `output_path`. `force` never replaces a daemon's recording."""
    if os.path.exists(output_path) and not force:
        raise SysmonError(
            f"{output_path} already exists; pass a different path to --output, or --force to replace it"
        )
    if rotated_paths := list_all_rotated_paths(os.path.realpath(output_path)):
        raise SysmonError(
            f"{rotated_paths[0]} is a rotated file of the recording {output_path}; "
            "pass a different path to --output"
        )
    writer = OutputWriter([log_path], force=force, is_protected_recording=_is_daemon_recording)
    writer.check_file(output_path)
    translator = LogTranslator(log_path, is_live=False)
    records = _generate_records(_read_events(log_path, translator))
    first_record = next(records, None)
    if first_record is None:
        raise _create_no_rows_error(log_path, translator.skipped_row_count)
    header: HeaderRecord = {
        "type": "header",
        "time": format_timestamp(time.time()),
        "host": _UNKNOWN_HOST,
        "format": FORMAT_VERSION,
        "version": VERSION,
    }
    options = get_encoder_options(output_path)
    with writer.open_file(output_path) as file:
        for record in chain([header, first_record], records):
            file.write(orjson.dumps(record, option=options))
    return ImportResult(translator.launch_count, translator.row_count, translator.skipped_row_count)


def _create_no_rows_error(path: str, skipped_row_count: int) -> SysmonError:
    cause = f"{path} has no `json_stats: {{...}}` lines in UTF-8"
    if skipped_row_count:
        cause += f", apart from {skipped_row_count} truncated or unrecognized"
    return SysmonError(f"{cause}; pass the log of a pycls, SlowFast or Detectron trainer")


def _is_daemon_recording(path: str) -> bool:
    """Return whether `path` has records that no import wrote. A daemon can append to an import."""
    return contains_records(path) and any(record.get("host") != _UNKNOWN_HOST for record in read(path))


def _read_events(path: str, translator: LogTranslator) -> Iterator[Event]:
    with open_record_file(path) as file:
        for chunk in iter(partial(file.read, _READ_CHUNK_BYTES), b""):
            yield from translator.translate_chunk(chunk)
    yield from translator.translate_chunk(b"\n")  # The last line may lack its terminator.
    yield from translator.finish_log()


def _generate_records(events: Iterator[Event]) -> Iterator[Record]:
    tracker = RunTracker(ProcessTable(KernelPaths()))
    peer = Peer(uid=0, pid=0, ancestry=[])
    analyzer = LiveAnalyzer()
    for event in events:
        for run_event in tracker.apply_event(peer, event):
            yield from analyzer.enrich_record(run_event.build_record(_UNKNOWN_HOST, event.time))
