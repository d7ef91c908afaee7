"""The progress bar of the commands that read recordings."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

    from sysmon.store.reader import ProgressCallback

# A shorter read needs no progress bar, and does not pay for importing rich.
_PROGRESS_BAR_DELAY_SECONDS = 0.5


class _DelayedProgressBar:
    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._display_time = time.monotonic() + _PROGRESS_BAR_DELAY_SECONDS
        self._completed_bytes = 0
        self._progress: Progress | None = None

    def add_completed_bytes(self, byte_count: int) -> None:
        self._completed_bytes += byte_count
        if self._progress is None:
            if time.monotonic() < self._display_time:
                return
            self._progress = self._create_progress()
            self._progress.start()
        self._progress.update(self._progress.task_ids[0], completed=self._completed_bytes)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.stop()

    def _create_progress(self) -> Progress:
        from rich.console import Console
        from rich.progress import Progress

        from sysmon.store.reader import get_recording_size

        progress = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        progress.add_task("Reading", total=sum(map(get_recording_size, self._paths)))
        return progress


@contextmanager
def show_progress_bar(paths: Sequence[str]) -> Iterator[ProgressCallback | None]:
    """Yield the callback for the number of bytes read from `paths`, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    with closing(_DelayedProgressBar(paths)) as progress_bar:
        yield progress_bar.add_completed_bytes
