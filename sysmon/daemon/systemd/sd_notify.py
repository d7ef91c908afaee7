"""systemd's notification protocol: one datagram for each change of state."""

import logging
import socket
from collections.abc import Mapping

log = logging.getLogger("sysmon")

# Several pings per timeout, so that one late ping does not restart the service.
_PINGS_PER_WATCHDOG_TIMEOUT = 4


class SystemdNotifier:
    """Has no effect outside a `Type=notify` unit."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        address = environ.get("NOTIFY_SOCKET", "")
        # A leading "@" denotes the abstract socket namespace.
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watchdog_timeout_seconds = int(environ.get("WATCHDOG_USEC") or 0) / 1e6
        self._ping_interval_seconds = watchdog_timeout_seconds / _PINGS_PER_WATCHDOG_TIMEOUT
        self._next_ping_time = 0.0

    def send_state(self, state: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
                notify_socket.sendto(state.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
        except OSError:
            log.debug("Cannot notify systemd.", exc_info=True)

    def ping_watchdog(self, now: float) -> None:
        """Call this from the main loop, so that systemd restarts the service if the loop hangs."""
        if self._ping_interval_seconds and now >= self._next_ping_time:
            self._next_ping_time = now + self._ping_interval_seconds
            self.send_state("WATCHDOG=1")
