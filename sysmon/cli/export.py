from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

import click

from sysmon.cli.progress_bar import show_progress_bar
from sysmon.cli.recording_inputs import (
    PATH_TYPE,
    force_option,
    paths_argument,
    print_run_notes,
    read_runs,
    require_extra,
    require_runs,
    resolve_input_paths,
    run_option,
)

if TYPE_CHECKING:
    from sysmon.analysis.offline.merged_run import MergedRun
    from sysmon.analysis.offline.record_filter import RecordFilter
    from sysmon.schema.record_types.records import Record

_TABULAR_FORMATS = ("csv", "parquet")
_DIRECTORY_FORMATS = ("tensorboard", "logdir")
_FORMATS = ("json", "jsonl", *_TABULAR_FORMATS, "trace", *_DIRECTORY_FORMATS)
_EPOCH_RANGE_PATTERN = re.compile(r"\s*(?P<first>-?\d{1,16})(?P<dash>-(?P<last>\d{1,16})?)?\s*")
# The end of an open range such as "3-". It exceeds every epoch, and the range's length still fits in 64 bits.
_MAX_EPOCH = 2**62


def _parse_epoch_ranges(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[range]:
    return [_parse_epoch_range(text) for value in values for text in value.split(",")]


def _parse_epoch_range(text: str) -> range:
    match = _EPOCH_RANGE_PATTERN.fullmatch(text)
    if match:
        first_epoch = int(match["first"])
        last_epoch = int(match["last"] or _MAX_EPOCH) if match["dash"] else first_epoch
        if first_epoch <= last_epoch:
            return range(first_epoch, last_epoch + 1)
    raise click.BadParameter(f"expected epoch numbers or ranges, such as 3, 3-5, 3- or 1,4, not {text!r}")


@click.command("export")
@paths_argument
@click.option(
    "-f",
    "--format",
    "output_format",
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="Output format.  [default: inferred from the suffix of OUT]",
)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    type=PATH_TYPE,
    default="-",
    help="Output file or directory.  [default: stdout]",
)
@run_option
@click.option(
    "--epoch",
    "epochs",
    metavar="N[-M]",
    multiple=True,
    callback=_parse_epoch_ranges,
    help="Select only these epochs, such as 3, 3-5, 3- or 1,4. Can be repeated.",
)
@click.option(
    "--phase", "phases", metavar="NAME", multiple=True, help="Select only this phase. Can be repeated."
)
@click.option(
    "--table",
    type=click.Choice(["records", "ranks", "epochs"], case_sensitive=False),
    help="For csv and parquet: write one row per record, rank or epoch.  [default: records]",
)
@force_option
def command(
    paths: tuple[str, ...],
    output_format: str | None,
    output: str,
    run_names: tuple[str, ...],
    epochs: list[range],
    phases: tuple[str, ...],
    table: str | None,
    force: bool,
) -> None:
    """Export recordings to another format.

    PATH is a recording or a directory. The default is the same as for `sysmon summary`.

    \b
    Example:
      sysmon export --format parquet --phase train -o train.parquet
    """
    from sysmon.analysis.offline.loader import guard_recordings
    from sysmon.analysis.offline.record_filter import RecordFilter
    from sysmon.store.atomic_output import STDOUT, OutputWriter
    from sysmon.store.discovery import expand_recording_paths
    from sysmon.views.export import rows
    from sysmon.views.export.columnar_table import ColumnarTable

    output_format = output_format or output.rpartition(".")[2].lower()
    if output_format not in _FORMATS:
        raise click.UsageError(
            f"Cannot infer the format from the output path {output!r}. "
            f"Pass `--format` with one of: {', '.join(_FORMATS)}."
        )
    if output == STDOUT and output_format in ("parquet", *_DIRECTORY_FORMATS):
        raise click.UsageError(
            f"`--format {output_format}` cannot write to stdout. Pass a path to `--output`."
        )
    if table and output_format not in _TABULAR_FORMATS:
        raise click.UsageError(f"`--table` applies only to csv and parquet, not to {output_format}.")
    write_output = _import_write_function(output_format)
    record_filter = RecordFilter(epochs, phases)
    input_paths = resolve_input_paths(paths)
    recording_paths = expand_recording_paths(input_paths)
    output_writer = OutputWriter(recording_paths, force=force)

    def read_matching_runs(*, with_time_series: bool) -> list[MergedRun]:
        runs = read_runs(recording_paths, run_names, with_time_series=with_time_series)
        print_run_notes(require_runs(runs, input_paths))
        return record_filter.require_matches(runs)

    if output_format in _DIRECTORY_FORMATS:
        # Trainers write files with the same names as the logdir format, and those must not be overwritten.
        output_writer.check_directory(output, must_be_empty=output_format == "logdir")
        with guard_recordings(recording_paths):
            write_output(read_matching_runs(with_time_series=True), record_filter, output, output_writer)
        return
    output_writer.check_file(output)
    with guard_recordings(recording_paths), output_writer.open_file(output) as file:
        if output_format == "trace":
            write_output(read_matching_runs(with_time_series=True), record_filter, file)
        elif table == "epochs":
            epoch_rows = rows.iterate_epoch_rows(read_matching_runs(with_time_series=False), record_filter)
            write_output(ColumnarTable(epoch_rows), file)
        else:
            with _open_filtered_records(recording_paths, run_names, record_filter) as records:
                if output_format in _TABULAR_FORMATS:
                    iterate_rows = rows.iterate_rank_rows if table == "ranks" else rows.iterate_record_rows
                    write_output(ColumnarTable(iterate_rows(records)), file)
                else:
                    write_output(records, file)


def _import_write_function(output_format: str) -> Callable[..., None]:
    """Return `write_<output_format>` from its module in `views.export`."""
    # tensorboardX would import torch, which takes 2 s. A None entry makes that import fail.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    module_name = "json" if output_format == "jsonl" else output_format
    with require_extra("export"):
        module = import_module(f"sysmon.views.export.{module_name}")
    write_function: Callable[..., None] = getattr(module, f"write_{output_format}")
    return write_function


@contextmanager
def _open_filtered_records(
    recording_paths: list[str], run_names: tuple[str, ...], record_filter: RecordFilter
) -> Iterator[Iterator[Record]]:
    """Yield the matching records, without those of files that are copies of other input files."""
    from sysmon.store.reader import iterate_records

    runs = read_runs(recording_paths, run_names) if run_names or len(recording_paths) > 1 else []
    print_run_notes(runs)
    nodes = [node for run in runs for node in run.nodes]
    # A run may be named only after its first records, so records are selected by host and run id.
    run_keys = {(node.host, node.timeline.run_id) for node in nodes} if run_names else None
    copy_paths = {path for node in nodes for path in node.copy_paths} - {node.path for node in nodes}
    original_paths = [path for path in recording_paths if path not in copy_paths]
    with show_progress_bar(original_paths) as on_progress:
        records = (record for path in original_paths for record in iterate_records(path, on_progress))
        yield record_filter.filter_records(records, run_keys)
