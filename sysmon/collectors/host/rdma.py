"""InfiniBand, RoCE and EFA traffic, which bypasses the network counters.

Each read is a slow firmware query, so this runs in the background.
"""

from __future__ import annotations

import os
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from sysmon.collectors.background import CollectTask
from sysmon.collectors.kernel_files import KernelFile, KernelPaths, list_directory
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.rates import compute_rate

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import RdmaSection

_WORD_BYTES = 4
_SATURATED_VALUES = (2**32 - 1, 2**64 - 1)  # InfiniBand counters saturate instead of wrapping.


class _PortSample(NamedTuple):
    read_time: float
    received_bytes: int | None = None
    sent_bytes: int | None = None


class RdmaCollector:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self._infiniband_directory = f"{kernel_paths.sys}/class/infiniband"
        self._missing_fields = missing_fields
        self._previous_samples: dict[str, _PortSample] = {}

    def list_tasks(self) -> dict[str, CollectTask[RdmaSection]]:
        tasks: dict[str, CollectTask[RdmaSection]] = {}
        for device in list_directory(self._infiniband_directory):
            ports_directory = f"{self._infiniband_directory}/{device}/ports"
            for port_number in list_directory(ports_directory):
                port = f"{device}/{port_number}"
                tasks[port] = partial(self._read_port_metrics, port, f"{ports_directory}/{port_number}")
        return tasks

    def _read_port_metrics(self, port: str, directory: str) -> RdmaSection:
        received_bytes = self._read_byte_count(port, directory, "port_rcv_data", "rx_bytes")
        sent_bytes = self._read_byte_count(port, directory, "port_xmit_data", "tx_bytes")
        now = monotonic()
        previous = self._previous_samples.get(port, _PortSample(now))
        self._previous_samples[port] = _PortSample(now, received_bytes, sent_bytes)
        seconds = now - previous.read_time
        return {
            "port": port,
            "received_bytes_per_second": compute_rate(received_bytes, previous.received_bytes, seconds),
            "sent_bytes_per_second": compute_rate(sent_bytes, previous.sent_bytes, seconds),
            "received_bytes": received_bytes,
            "sent_bytes": sent_bytes,
            "age_seconds": 0.0,
        }

    def _read_byte_count(self, port: str, directory: str, counter: str, efa_counter: str) -> int | None:
        path = f"{directory}/counters/{counter}"
        # AWS EFA has no `counters` directory. Its `hw_counters` are in bytes and 64 bits wide.
        efa_path = f"{directory}/hw_counters/{efa_counter}"
        try:
            if not os.path.exists(path) and os.path.exists(efa_path):
                return int(KernelFile(efa_path).read())
            word_count = int(KernelFile(path).read())
        except (OSError, ValueError) as error:
            self._missing_fields.add_reason(f"rdma: {port}", error)
            return None
        if word_count in _SATURATED_VALUES:
            self._missing_fields.add_reason(f"rdma: {port}", "the port's traffic counter is saturated")
            return None
        return word_count * _WORD_BYTES
