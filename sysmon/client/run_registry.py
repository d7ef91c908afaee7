"""The runs that are open in this process, and their handling at a fork, at a cell's end and at exit."""

import atexit
import os
import sys
from threading import get_ident
from typing import Generic, Protocol, TypeVar

from sysmon.client.event_sender import EventSender
from sysmon.client.exit_status import get_uncaught_exception, set_exiting


class Closable(Protocol):
    def close(self, error: BaseException | None = None) -> None: ...


R = TypeVar("R", bound=Closable)
R_contra = TypeVar("R_contra", contravariant=True)


class RunObserver(Protocol[R_contra]):
    def on_run_opened(self, run: R_contra) -> None:
        """Called when a run is created, unpickled or inherited through a fork."""

    def on_run_closing(self, run: R_contra, error: BaseException | None) -> None:
        """Called before the run's last event."""


class RunRegistry(Generic[R]):
    """One for the process."""

    def __init__(self) -> None:
        self.open_runs: dict[str, R] = {}  # By run id. This also keeps them from the garbage collector.
        self.observers: list[RunObserver[R]] = []
        self._senders: dict[str, EventSender] = {}  # By run id.
        self._thread_ids: dict[str, int] = {}  # By run id: the thread that opened it. Only under IPython.
        self._finalizer_pids: set[int] = set()
        os.register_at_fork(after_in_child=self._reset_after_fork)
        atexit.register(self._close_runs_at_exit)

    def add_run(self, run: R, sender: EventSender) -> None:
        run_id = sender.identity["run_id"]
        self._senders[run_id] = sender
        self.open_runs[run_id] = run
        for observer in self.observers:
            observer.on_run_opened(run)
        if not sender.is_copy:
            self._register_cell_hook(run_id)
            self._register_finalizer()

    def remove_run(self, run: R, run_id: str, error: BaseException | None) -> bool:
        """Return False if the run was already removed, perhaps by another thread."""
        if self.open_runs.get(run_id) is not run or not self.open_runs.pop(run_id, None):
            return False
        self._senders.pop(run_id, None)
        self._thread_ids.pop(run_id, None)
        for observer in self.observers:
            observer.on_run_closing(run, error)
        return True

    def list_copies(self) -> list[R]:
        """Return the open runs that another process owns, oldest first."""
        return [run for run, sender in self._list_runs() if sender.is_copy]

    def _list_runs(self) -> list[tuple[R, EventSender]]:
        senders = dict(self._senders)
        return [(run, senders[run_id]) for run_id, run in list(self.open_runs.items()) if run_id in senders]

    def _register_finalizer(self) -> None:
        """A child of `multiprocessing` may exit without running `atexit` handlers."""
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process() and os.getpid() not in self._finalizer_pids:
            from multiprocessing.util import Finalize

            self._finalizer_pids.add(os.getpid())
            Finalize(None, self._close_runs_at_exit, exitpriority=0)

    def _register_cell_hook(self, run_id: str) -> None:
        get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
        shell = get_shell() if get_shell else None
        if shell:
            self._thread_ids[run_id] = get_ident()
            if self._report_cell_end not in shell.events.callbacks["post_run_cell"]:
                shell.events.register("post_run_cell", self._report_cell_end)

    def _report_cell_end(self, result: object) -> None:
        """Report a pause in the runs of the shell's thread. Other threads keep training between cells."""
        for run_id, sender in list(self._senders.items()):
            if self._thread_ids.get(run_id) == get_ident():
                sender.send_event({"event": "tally", "cell_ended": True})

    def _reset_after_fork(self) -> None:
        self._thread_ids.clear()
        for run, sender in self._list_runs():
            sender.reset_after_fork()
            self.add_run(run, sender)

    def _close_runs_at_exit(self) -> None:
        set_exiting()
        error = get_uncaught_exception()
        for run in list(self.open_runs.values()):
            run.close(error)
