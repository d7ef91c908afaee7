"""The host's name in records and file names. The launcher needs it without loading any collector."""

import socket

from sysmon.protocol.json_values import to_json_text


def get_host_name() -> str:
    return to_json_text(socket.gethostname())
