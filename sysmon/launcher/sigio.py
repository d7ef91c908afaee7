"""Signal-driven I/O, which lets the launcher wait for sockets and signals in one `sigwaitinfo`."""

import fcntl
import os
import socket


def enable_sigio(connection: socket.socket) -> None:
    """Have the kernel send SIGIO to this process when `connection` receives data or is disconnected."""
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, fcntl.fcntl(connection, fcntl.F_GETFL) | os.O_ASYNC)
