"""Times with a UTC offset are the same instants for every reader."""

import itertools
import re
from datetime import datetime, timedelta, timezone

import pytest

from sysmon.schema.records import parse_unix_seconds

TIMESTAMP_PATTERN = re.compile(r'(?<=")\d{4}-\d\d-\d\dT[\d:.]+Z(?=")')


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-02T17:10:39.500Z",
        "2027-01-02T17:10:39.5z",
        "2027-01-02T17:10:39.500",
        "2027-01-02T17:10:39.500000000+00:00",
        "2027-01-02T22:40:39.500+05:30",
        "2027-01-02T09:10:39,5-0800",
        "2027-01-03T02:10:39.500+09",
    ],
)
def test_iso_8601_variants_parse_to_same_instant(text):
    assert parse_unix_seconds(text) == datetime(2027, 1, 2, 17, 10, 39, 500_000, timezone.utc).timestamp()


def test_utc_offsets_do_not_change_any_view(sandbox):
    daemon = sandbox.start_daemon()
    sandbox.run_python("""
        with sysmon.Run("r") as run:
            for epoch in range(2):
                with run.epoch(epoch), run.phase("train"):
                    run.step({"loss": 1.0})
                    run.log({"top1": epoch})
    """)
    sandbox.stop_daemon(daemon)
    commands = (
        ("summary", "--json"),
        ("tail", "--no-follow", "--json", "-n", "100"),
        ("export", "--format", "csv", "-o", "-"),
        ("export", "--format", "trace", "-o", "-"),
    )
    expected = [sandbox.run_sysmon(*command).stdout for command in commands]
    zones = itertools.cycle(timezone(timedelta(hours=hours)) for hours in (5.5, -8, 0))

    def convert_timestamp(match):
        instant = datetime.fromisoformat(match[0].replace("Z", "+00:00"))
        return instant.astimezone(next(zones)).isoformat(timespec="milliseconds")

    sandbox.recording_path.write_text(
        TIMESTAMP_PATTERN.sub(convert_timestamp, sandbox.recording_path.read_text())
    )
    assert "+05:30" in sandbox.recording_path.read_text()
    assert [sandbox.run_sysmon(*command).stdout for command in commands] == expected
