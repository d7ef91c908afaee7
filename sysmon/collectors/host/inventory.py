"""The hardware inventory. A worker process collects it, so that the daemon never blocks on it."""

from __future__ import annotations

import logging
import select
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from sysmon.worker_process import WorkerProcess

if TYPE_CHECKING:
    from sysmon.schema.record_types.hardware import HostInventory

log = logging.getLogger("sysmon")


class InventoryCollector:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.sections: HostInventory = {}
        self._worker: WorkerProcess | None = None
        try:
            self._worker = WorkerProcess("sysmon.collectors.host.inventory_worker", environ)
        except OSError:
            log.debug("cannot start the inventory worker", exc_info=True)

    @property
    def is_complete(self) -> bool:
        return self._worker is None

    def poll(self) -> None:
        """Merge the worker's new messages into `sections`."""
        if not self._worker:
            return
        has_exited = self._worker.process.poll() is not None  # Checked first, so that no message is lost.
        for message in self._worker.receive():
            self.sections |= cast("HostInventory", message)
        if has_exited:
            self._release_worker()

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the worker's first message, but never for py-cpuinfo."""
        if self._worker and not self.sections:
            poller = select.poll()
            poller.register(self._worker.output, select.POLLIN)
            poller.poll(timeout * 1000)
        self.poll()
        self._release_worker()

    def _release_worker(self) -> None:
        if self._worker:
            self._worker.close_pipes()
            self._worker = None
