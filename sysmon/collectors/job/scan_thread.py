"""Runs a scan of /proc that may block on a process's mmap lock, outside the sampling loop."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from sysmon.collectors.debug_log import CollectorTimer

ResultT = TypeVar("ResultT")


def start_scan_thread(name: str, scan: Callable[[], ResultT]) -> Future[ResultT]:
    """Call `scan` in a new thread. Raise RuntimeError if the thread limit is reached.

    A `ThreadPoolExecutor` joins its threads at exit, so a blocked scan would block the daemon's exit.
    """
    future: Future[ResultT] = Future()

    def run_scan() -> None:
        timer = CollectorTimer("job background")
        try:
            future.set_result(scan())
        except Exception as error:
            future.set_exception(error)
        timer.record_lap(name)
        timer.log_durations()

    threading.Thread(target=run_scan, name=name, daemon=True).start()
    return future
