"""The `status` request, which several commands send."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from sysmon.protocol.control_client import ControlClient
    from sysmon.schema.record_types.control import StatusReply


def request_status(client: ControlClient) -> StatusReply:
    return cast("StatusReply", client.send_request({"ask": "status"}))
