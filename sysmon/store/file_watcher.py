"""File change notifications. Callers also poll, because network file systems send none."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from watchdog import events
from watchdog.observers import Observer

# Excludes open and close events, because reading the file would then trigger the next notification.
_CHANGE_EVENT_TYPES: list[type[events.FileSystemEvent]] = [
    events.FileModifiedEvent,
    events.FileCreatedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
]


class _ChangeHandler(events.FileSystemEventHandler):
    def __init__(self, path: str, change_event: threading.Event) -> None:
        self._path = path
        self._change_event = change_event

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if self._path in (event.src_path, event.dest_path):
            self._change_event.set()


@contextmanager
def watch_file(path: str, change_event: threading.Event) -> Iterator[None]:
    """Set `change_event` whenever `path` changes, until the context exits."""
    path = os.path.realpath(path)
    observer = Observer()
    # If the directory is missing or the inotify limit is reached, the caller's polling still works.
    with suppress(OSError):
        # The directory is watched, because editors save a file by renaming another over it.
        observer.schedule(
            _ChangeHandler(path, change_event), os.path.dirname(path), event_filter=_CHANGE_EVENT_TYPES
        )
        observer.start()
    try:
        yield
    finally:
        if observer.is_alive():
            observer.stop()
