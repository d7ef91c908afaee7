"""The host's network traffic, with each packet counted at one interface."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from sysmon.collectors.kernel_files import KernelFile, KernelPaths, list_directory, read_int
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.rates import compute_total_rate

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import NetworkSection

_ARPHRD_INFINIBAND = 32
_NET_DEV_HEADER_LINES = 2


class InterfaceCounters(NamedTuple):
    received_bytes: int
    sent_bytes: int
    errors: int
    drops: int


NetworkSample = dict[str, InterfaceCounters]  # By interface name.


def select_external_interfaces(names: Iterable[str], kernel_paths: KernelPaths) -> set[str]:
    """Return the interfaces where traffic leaves the host or container.

    Bonds, VLANs and bridges repeat the traffic of their lower interfaces.
    """
    directory = f"{kernel_paths.sys}/class/net"
    # IP over InfiniBand is included in the `rdma` metrics.
    candidates = {
        name for name in names if name != "lo" and read_int(f"{directory}/{name}/type") != _ARPHRD_INFINIBAND
    }
    physical_interfaces = {
        name
        for name in candidates
        if os.path.exists(f"{directory}/{name}/device")
        # A NIC whose master is a NIC is a virtual function, and the master reports its traffic too.
        and not os.path.exists(f"{directory}/{name}/master/device")
    }
    if physical_interfaces:
        return physical_interfaces
    return {
        name
        for name in candidates
        if not any(entry.startswith("lower_") for entry in list_directory(f"{directory}/{name}"))
    }


def _parse_interface_counters(row: str) -> InterfaceCounters:
    """Parse a row of /proc/net/dev, without the interface name."""
    columns = row.split()
    received_bytes, _, receive_errors, receive_drops = map(int, columns[:4])
    sent_bytes, _, send_errors, send_drops = map(int, columns[8:12])
    return InterfaceCounters(
        received_bytes, sent_bytes, receive_errors + send_errors, receive_drops + send_drops
    )


class NetworkCollector:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self._kernel_paths = kernel_paths
        self._missing_fields = missing_fields
        self._net_dev_file = KernelFile(f"{kernel_paths.proc}/net/dev")
        self._known_interfaces: set[str] = set()
        self._external_interfaces: set[str] = set()

    def read(self) -> NetworkSample:
        lines = self._net_dev_file.read().decode(errors="replace").splitlines()[_NET_DEV_HEADER_LINES:]
        rows = dict(line.lstrip().split(":", 1) for line in lines)
        if rows.keys() != self._known_interfaces:
            self._external_interfaces = select_external_interfaces(rows, self._kernel_paths)
            self._known_interfaces = set(rows)
        sample = {name: _parse_interface_counters(rows[name]) for name in self._external_interfaces}
        if not sample:
            self._missing_fields.add_reason(
                "network.received_bytes", "no network interface other than loopback is visible"
            )
        return sample

    def compute_metrics(
        self, current: NetworkSample, previous: NetworkSample | None, seconds: float
    ) -> NetworkSection:
        received_pairs = []
        sent_pairs = []
        for name, counters in current.items():
            if previous and name in previous:
                received_pairs.append((counters.received_bytes, previous[name].received_bytes))
                sent_pairs.append((counters.sent_bytes, previous[name].sent_bytes))
        received_bytes = sent_bytes = errors = drops = None
        if current:
            received_bytes, sent_bytes, errors, drops = map(sum, zip(*current.values(), strict=True))
        return {
            "received_bytes_per_second": compute_total_rate(received_pairs, seconds),
            "sent_bytes_per_second": compute_total_rate(sent_pairs, seconds),
            "received_bytes": received_bytes,
            "sent_bytes": sent_bytes,
            "errors": errors,
            "drops": drops,
        }
