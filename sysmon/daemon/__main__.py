"""The daemon as a child of `sysmon start` or `sysmon run`. `launcher/daemon_process.py` is the parent's side.

Paths and flags are exchanged in hexadecimal, because they may contain bytes that are not UTF-8.
"""

import atexit
import gc
import logging
import os
import signal
import sys

import orjson

from sysmon.daemon.startup import run_daemon
from sysmon.errors import SysmonError
from sysmon.protocol.json_values import to_json_text
from sysmon.worker_process import create_report_function


def main() -> None:
    # A launcher that restarts the daemon has signals blocked, and the mask is inherited.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    atexit.register(gc.freeze)  # Skips the interpreter's final collections, which delay the launcher.
    send_to_parent = create_report_function()
    request = orjson.loads(sys.stdin.buffer.read())
    flags = {name: os.fsdecode(bytes.fromhex(value)) for name, value in request["flags"].items()}
    launcher_pid = request["wrapper"]
    saved_state = bytes.fromhex(request["saved_state"])

    def report_ready(output_path: str, socket_path: str) -> None:
        send_to_parent({"output": os.fsencode(output_path).hex(), "socket": os.fsencode(socket_path).hex()})

    try:
        run_daemon(
            flags,
            os.environ,
            flags["folder"],
            report_ready,
            launcher_pid=launcher_pid,
            saved_state=saved_state,
            log_to_file=launcher_pid is None,
        )
    except SysmonError as error:
        logging.getLogger("sysmon").debug("The daemon failed to start.", exc_info=True)
        send_to_parent({"error": to_json_text(str(error))})
        sys.exit(1)


main()
