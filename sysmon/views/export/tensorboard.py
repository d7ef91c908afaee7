"""Writes TensorBoard event files."""

import os
import struct
from collections.abc import Iterable
from itertools import chain

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.analysis.offline.record_filter import RecordFilter
from sysmon.store.atomic_output import OutputWriter
from sysmon.views.export.file_names import FileNameAllocator
from sysmon.views.export.scalars import Scalars, iterate_epoch_scalars, iterate_node_scalars

_MAX_RUN_NAME_LENGTH = 48  # Leaves space for the run id in a directory name.


def write_tensorboard(
    runs: list[MergedRun], record_filter: RecordFilter, output_directory: str, writer: OutputWriter
) -> None:
    """Write one subdirectory per run. A multi-node run has a further subdirectory per node."""
    directory_names = FileNameAllocator()
    for run in runs:
        # The id separates runs with the same name that are exported to one directory at different times.
        name = f"{run.summary['run'][:_MAX_RUN_NAME_LENGTH]}-{run.summary['run_id']}"
        _write_run(
            run, record_filter, os.path.join(output_directory, directory_names.allocate_name(name)), writer
        )


def _write_run(run: MergedRun, record_filter: RecordFilter, directory: str, writer: OutputWriter) -> None:
    epoch_scalars = iterate_epoch_scalars(run, record_filter)
    if len(run.nodes) == 1:
        node_scalars = iterate_node_scalars(run, run.nodes[0], record_filter)
        _write_event_file(writer, directory, run.start_time, chain(epoch_scalars, node_scalars))
        return
    _write_event_file(writer, directory, run.start_time, epoch_scalars)
    directory_names = FileNameAllocator()
    for node in run.nodes:
        node_directory = os.path.join(directory, directory_names.allocate_name(node.host))
        node_scalars = iterate_node_scalars(run, node, record_filter)
        _write_event_file(writer, node_directory, run.start_time, node_scalars)


def _write_event_file(
    writer: OutputWriter, directory: str, start_time: float, scalars: Iterable[Scalars]
) -> None:
    """Avoid tensorboardX's writer, which needs a thread, a queue and one record per value."""
    with writer.open_file(os.path.join(directory, f"events.out.tfevents.{int(start_time)}.sysmon")) as file:
        file.write(_encode_event(Event(wall_time=start_time, file_version="brain.Event:2")))
        for wall_time, x, values_by_tag in scalars:
            if not values_by_tag:
                continue
            event = Event(wall_time=wall_time, step=x)
            for tag, value in values_by_tag.items():
                event.summary.value.add(tag=tag, simple_value=value)
            file.write(_encode_event(event))


def _encode_event(event: Event) -> bytes:
    """Return `event` as a TFRecord: its length and its data, each followed by a checksum."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join(field + struct.pack("<I", masked_crc32c(field)) for field in (length, data))
