"""Sets up a daemon in this process: its recording, socket, signal handlers and log."""

from __future__ import annotations

import itertools
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from sysmon.client.distributed import is_multi_node
from sysmon.collectors.host_name import get_host_name
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.process import ProcessTable
from sysmon.daemon.loop import Daemon
from sysmon.daemon.server.listening_socket import (
    ListeningSocket,
    create_private_socket_path,
    prepare_default_socket_path,
)
from sysmon.daemon.server.socket_server import SocketServer
from sysmon.daemon.settings import Flags, Settings, load_settings
from sysmon.errors import SysmonError, describe_error, format_missing_extra
from sysmon.log_setup import configure_logging
from sysmon.schema.records import DEFAULT_RECORDING_PATH, VERSION, format_timestamp
from sysmon.store.active_file import RecordingLockedError
from sysmon.store.recording_writer import RecordingWriter
from sysmon.tracking.saved_state import SavedState, parse_state

if TYPE_CHECKING:
    from sysmon.schema.record_types.summary import RunSummary
    from sysmon.views.prometheus import PrometheusExporter

log = logging.getLogger("sysmon")

# Enough for `MAX_CONNECTIONS` sockets with their journals, and for the collectors' open files.
_TARGET_DESCRIPTOR_LIMIT = 16384


def run_daemon(
    flags: Flags,
    environ: Mapping[str, str],
    base_directory: str,
    on_ready: Callable[[str, str], None],
    *,
    launcher_pid: int | None = None,
    saved_state: bytes = b"",
    log_to_file: bool = False,
    kernel_paths: KernelPaths = KernelPaths(),  # noqa: B008 (immutable)
) -> None:
    """Record until stopped. `on_ready` is called with the paths of the recording and the socket.

    `launcher_pid` is the pid of the `sysmon run` that owns this daemon. Such a daemon exits with its
    command, ignores the signals that the job receives, and by default logs only warnings. With
    `saved_state`, the contents of a `StateFile`, it replaces a daemon that died, and uses the same socket
    and recording. `log_to_file` redirects stderr to `<socket path>.log` once both are open.
    """
    start_timestamp = format_timestamp(time.time())
    has_launcher = launcher_pid is not None
    configure_logging(environ, default_level=logging.WARNING if has_launcher else logging.INFO)
    previous_state = parse_state(saved_state) if saved_state else None  # May log a warning.
    read_settings = partial(load_settings, flags, environ, base_directory)
    settings = read_settings()
    if previous_state:
        settings = replace(settings, output=previous_state.output_path, socket=previous_state.socket_path)
    _raise_descriptor_limit()

    with ExitStack() as stack:
        if previous_state and previous_state.is_socket_directory_private:
            _remove_socket_directory_on_exit(previous_state.socket_path, stack)
        process_table = ProcessTable(kernel_paths)
        if has_launcher:
            server = _open_launcher_server(settings, environ, process_table, stack)
        else:
            server = _open_standalone_server(settings, environ, process_table)
        stack.callback(lambda: server.listener.close())  # The server may replace its listener.
        socket_path = server.listener.path
        exporter = _open_exporter(settings, is_optional=has_launcher)
        has_multiple_nodes = bool(flags.get("nodes")) or is_multi_node(environ)
        candidate_paths = _iterate_recording_paths(
            settings.output, base_directory, allow_numbered=has_launcher, include_host=has_multiple_nodes
        )
        recording_writer = _open_recording(settings, candidate_paths)
        # This precedes the start of the worker processes, which inherit stderr at DEBUG level.
        if log_to_file:
            _redirect_stderr(f"{socket_path}.log")
        log.debug(
            "Starting sysmon %s (pid %d) with settings: %s", VERSION, os.getpid(), settings.format_values()
        )

        is_launcher_alive = (lambda: os.getppid() == launcher_pid) if has_launcher else None
        daemon = Daemon(
            settings, server, recording_writer, kernel_paths, environ, is_launcher_alive, exporter
        )
        if has_launcher:
            is_socket_private = socket_path != settings.socket
            initial_state = SavedState(recording_writer.path, socket_path, is_socket_private, start_timestamp)
            daemon.restore_state(previous_state or initial_state)
        _install_signal_handlers(daemon, is_stoppable=not has_launcher)
        if settings.config:
            _start_config_reloader(daemon, settings.config, read_settings)
        on_ready(recording_writer.path, socket_path)
        for warning in settings.get_warnings():
            log.warning("%s", warning)
        daemon.run()

    if has_launcher and not daemon.settings.quiet:
        _print_summaries(daemon, previous_state)


def _redirect_stderr(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as error:
        raise SysmonError(f"Cannot open the log file {describe_error(error)}") from error
    os.dup2(descriptor, sys.stderr.fileno())
    os.close(descriptor)


def _print_summaries(daemon: Daemon, previous_state: SavedState | None) -> None:
    from sysmon.views.summary import format_summary

    try:
        summaries = _read_summaries(previous_state) if previous_state else daemon.get_run_summaries()
        print("\n".join(f"\nsysmon: {format_summary(summary)}" for summary in summaries), file=sys.stderr)
    except (OSError, SysmonError):
        log.debug("Cannot print the run summaries.", exc_info=True)


def _read_summaries(state: SavedState) -> list[RunSummary]:
    """Read the command's runs from the recording: a restarted daemon's live analysis lacks their start."""
    from sysmon.analysis.offline.loader import load_runs

    runs = load_runs([state.output_path])
    return [run.summary for run in runs if run.summary["started"] >= state.start_timestamp]


def _open_standalone_server(
    settings: Settings, environ: Mapping[str, str], process_table: ProcessTable
) -> SocketServer:
    def create_listener() -> ListeningSocket:
        # Prepared for each listener, because the runtime directory is removed when the user logs out.
        path = settings.socket or prepare_default_socket_path(environ)
        return ListeningSocket(path, settings.socket_group)

    return SocketServer(create_listener, process_table)


def _open_launcher_server(
    settings: Settings, environ: Mapping[str, str], process_table: ProcessTable, stack: ExitStack
) -> SocketServer:
    """Listen on the configured socket if it is available, and otherwise on a private one."""
    if settings.socket:
        try:
            return SocketServer(
                partial(ListeningSocket, settings.socket, settings.socket_group), process_table
            )
        except SysmonError as error:
            # SYSMON_SOCKET usually points clients to a long-running daemon, so its being in use is normal.
            if settings.socket != environ.get("SYSMON_SOCKET"):
                log.warning("Using a private socket instead of the configured one. %s", error)
            else:
                log.debug("Using a private socket instead of SYSMON_SOCKET. %s", error)
    path = create_private_socket_path(environ)
    _remove_socket_directory_on_exit(path, stack)
    return SocketServer(partial(ListeningSocket, path, settings.socket_group), process_table)


def _remove_socket_directory_on_exit(socket_path: str, stack: ExitStack) -> None:
    stack.enter_context(suppress(OSError))
    stack.callback(os.rmdir, os.path.dirname(socket_path))


def _iterate_recording_paths(
    output_path: str | None, base_directory: str, *, allow_numbered: bool, include_host: bool
) -> Iterator[str]:
    """Yield the paths to try for the recording, in order of preference."""
    stem, suffix = os.path.splitext(output_path or os.path.join(base_directory, DEFAULT_RECORDING_PATH))
    if include_host:
        stem += "." + get_host_name().replace("/", "_")
    if output_path:
        yield output_path
        if include_host:
            yield stem + suffix
        return
    yield stem + suffix
    if allow_numbered:
        for number in itertools.count(2):
            yield f"{stem}.{number}{suffix}"


def _open_recording(settings: Settings, candidate_paths: Iterator[str]) -> RecordingWriter:
    """Open the first of `candidate_paths` that no other daemon has locked."""
    preferred_path = next(candidate_paths)
    path = preferred_path
    while True:
        try:
            recording_writer = RecordingWriter(path, get_host_name(), settings.rotation_policy)
            break
        except RecordingLockedError:
            next_path = next(candidate_paths, None)
            if next_path is None:
                raise
            path = next_path
    if path != preferred_path:
        log.warning(
            "%s is in use by another daemon; recording to %s instead.",
            os.path.basename(preferred_path),
            os.path.basename(path),
        )
    recording_writer.header_fields = {"interval_seconds": settings.interval}
    return recording_writer


def _open_exporter(settings: Settings, *, is_optional: bool) -> PrometheusExporter | None:
    """With `is_optional`, a failure is only logged: under `sysmon run`, the recording has priority."""
    if not settings.prometheus:
        return None
    host, port = settings.prometheus
    try:
        from sysmon.views.prometheus import PrometheusExporter

        return PrometheusExporter(host, port)
    except (ModuleNotFoundError, OSError) as error:
        cause = describe_error(error) if isinstance(error, OSError) else format_missing_extra("prometheus")
        message = f"Cannot serve Prometheus metrics at {host}:{port}: {cause}"
        if not is_optional:
            raise SysmonError(message) from error
        log.warning("%s", message)
        return None


def _install_signal_handlers(daemon: Daemon, *, is_stoppable: bool) -> None:
    # The kernel may deliver a signal to any thread, which would not interrupt the main thread's poll.
    signal.set_wakeup_fd(daemon.server.wakeup_fd, warn_on_full_buffer=False)
    stop_handler = _create_signal_handler(daemon, daemon.stop) if is_stoppable else signal.SIG_IGN
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, stop_handler)
    for signal_number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signal_number, signal.SIG_IGN)


def _create_signal_handler(daemon: Daemon, callback: Callable[[], None]) -> Callable[..., None]:
    """Return a signal handler that defers `callback` to the main loop."""
    return lambda signal_number, frame: daemon.server.call_soon(callback)


def _start_config_reloader(daemon: Daemon, config_path: str, read_settings: Callable[[], Settings]) -> None:
    """Reload the config file when it changes, and on SIGHUP."""
    from sysmon.daemon.config_reloader import ConfigReloader

    reloader = ConfigReloader(
        config_path,
        read_settings,
        on_reload=lambda settings: daemon.server.call_soon(partial(daemon.apply_settings, settings)),
        on_error=lambda cause: daemon.server.call_soon(partial(daemon.report_reload_error, cause)),
    )
    signal.signal(signal.SIGHUP, _create_signal_handler(daemon, reloader.request_reload))


def _raise_descriptor_limit() -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_soft_limit = max(soft_limit, min(_TARGET_DESCRIPTOR_LIMIT, hard_limit))
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft_limit, hard_limit))
    except (OSError, ValueError):
        log.debug("Cannot raise the open file limit to %d.", new_soft_limit, exc_info=True)
