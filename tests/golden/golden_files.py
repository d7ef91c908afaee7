"""Compares a JSON document with its golden files, or rewrites them if UPDATE_GOLDEN is set."""

import json
import os
from pathlib import Path

GOLDEN_DIRECTORY = Path(__file__).parent
INPUT_DIRECTORY = GOLDEN_DIRECTORY / "inputs"
MESSAGE_KEYS = ("verdict", "message", "advice", "notes")
MESSAGE_PLACEHOLDER = "<message>"


def assert_matches_golden(name, document, message_keys=MESSAGE_KEYS):
    """Strings under `message_keys` are compared with messages/NAME.txt, and the rest with values/NAME.txt."""
    message_lines = []
    values = _extract_messages(document, "$", message_keys, message_lines)
    _assert_file_matches(GOLDEN_DIRECTORY / "values" / f"{name}.txt", list(_format_lines(values, "$")))
    _assert_file_matches(GOLDEN_DIRECTORY / "messages" / f"{name}.txt", message_lines)


def read_golden_values(name):
    """Return the scalar members in values/NAME.txt, by path."""
    lines = (GOLDEN_DIRECTORY / "values" / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    rows = (line.split(" ", 1) for line in lines)
    return {path: json.loads(members) for path, members in rows}


def _assert_file_matches(path, actual_lines):
    if os.environ.get("UPDATE_GOLDEN") and actual_lines:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(actual_lines) + "\n", encoding="utf-8")
    expected_lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    for actual, expected in zip(actual_lines, expected_lines, strict=False):
        assert actual == expected, f"{path} differs; if intended, run `make golden`\n-{expected}\n+{actual}"
    assert len(actual_lines) == len(expected_lines), f"{path} has a different line count"


def _extract_messages(value, path, message_keys, message_lines, is_message=False):
    """Return `value` with a placeholder for each message, and append the messages to `message_lines`."""
    if isinstance(value, dict):
        return {
            key: _extract_messages(
                value[key], f"{path}.{key}", message_keys, message_lines, key in message_keys
            )
            for key in sorted(value)
        }
    if isinstance(value, list):
        return [
            _extract_messages(item, f"{path}[{index}]", message_keys, message_lines, is_message)
            for index, item in enumerate(value)
        ]
    if is_message and isinstance(value, str):
        message_lines.append(f"{path} {json.dumps(value)}")
        return MESSAGE_PLACEHOLDER
    return value


def _format_lines(value, path):
    if not _contains_object(value):
        yield f"{path} {json.dumps(value)}"
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _format_lines(item, f"{path}[{index}]")
    else:
        scalar_members = {key: member for key, member in value.items() if not _contains_object(member)}
        if scalar_members:
            yield f"{path} {json.dumps(scalar_members)}"
        for key, member in value.items():
            if key not in scalar_members:
                yield from _format_lines(member, f"{path}.{key}")


def _contains_object(value):
    if isinstance(value, list):
        return any(_contains_object(item) for item in value)
    return isinstance(value, dict) and bool(value)
