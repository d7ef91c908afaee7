"""Converts a run's config to JSON of bounded size, with possible secrets masked."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from sysmon.client import conversion
from sysmon.client.encoding import encode_line
from sysmon.client.once_logger import OnceLogger, is_from_signal_handler
from sysmon.client.string_redaction import (
    MASK,
    Sensitivity,
    get_sensitivity,
    is_numeric_secret,
    is_secret_name,
    redact_string,
)
from sysmon.protocol.json_values import JsonObject, to_json_number, to_json_text
from sysmon.protocol.limits import MAX_INTEGER, MAX_NAME_COUNT

_MAX_BYTES = 256 << 10  # The config is sent in one message, which must stay below MAX_LINE_BYTES.
_MAX_VALUES = 20_000  # Bounds the time to copy a config that references a dataset.
_MAX_DEPTH = 16  # Ends reference cycles, and stays below MAX_NESTING_DEPTH.
# Tried in order until the config fits. A longer nested collection is replaced by its type and length.
_COLLECTION_LENGTH_LIMITS = (_MAX_VALUES, 1000, 100, 10)


class _ConfigTooLargeError(ValueError):
    pass


def redact_config(config: object, logger: OnceLogger) -> JsonObject | None:
    """Return a masked copy of `config`, a dict, dataclass or namespace. On failure, warn and return None."""
    if config is None:
        return None
    try:
        fields: Mapping[Any, Any] = {}
        if config:
            fields = _get_fields(config) or vars(config)
        for max_length in _COLLECTION_LENGTH_LIMITS[:-1]:
            with suppress(_ConfigTooLargeError):
                return _copy_config(fields, max_length)
        return _copy_config(fields, _COLLECTION_LENGTH_LIMITS[-1])
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        logger.warn_once(
            "config", f"`config` is not recorded: {error}. Pass a dict with only the settings to record."
        )
        return None


def _copy_config(fields: Mapping[Any, Any], max_length: int) -> JsonObject:
    redacted = _ConfigRedactor(max_length).copy_value(fields, _MAX_DEPTH)
    if len(encode_line(redacted)) > _MAX_BYTES or len(redacted) > MAX_NAME_COUNT:
        raise _ConfigTooLargeError(f"it exceeds {_MAX_BYTES >> 10} KiB or {MAX_NAME_COUNT} top-level keys")
    return dict(redacted)


def _get_fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the members of a mapping, dataclass or namespace, or None for any other type."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if type(value).__name__.endswith("Namespace") else None


def _is_collection(value: object) -> bool:
    # OmegaConf's `ListConfig` is matched by name, since OmegaConf may not be installed.
    return isinstance(value, list | tuple | set) or type(value).__name__ == "ListConfig"


class _ConfigRedactor:
    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._remaining_values = _MAX_VALUES

    def copy_value(
        self,
        value: Any,
        remaining_depth: int,
        key: str = "",
        parent_sensitivity: Sensitivity = Sensitivity.NONE,
    ) -> Any:
        """Copy `value`, which is stored under `key`. `parent_sensitivity` is the maximum over outer keys."""
        self._remaining_values -= 1
        if self._remaining_values < 0:
            raise _ConfigTooLargeError(f"it contains more than {_MAX_VALUES} values")
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            if is_numeric_secret(key, value):
                return MASK
            return int(value) if abs(value) <= MAX_INTEGER else str(value)
        if isinstance(value, float):
            return to_json_number(float(value))
        sensitivity = max(parent_sensitivity, get_sensitivity(key))
        if isinstance(value, str) or hasattr(value, "__fspath__"):
            return redact_string(to_json_text(str(value)), key, sensitivity)
        fields = _get_fields(value) if remaining_depth else None
        if fields is not None:
            if len(fields) > self._max_length and remaining_depth < _MAX_DEPTH:
                return f"<{type(value).__name__} of {len(fields)} items>"
            return self._copy_fields(fields, remaining_depth - 1, sensitivity)
        if remaining_depth and _is_collection(value):
            if len(value) > self._max_length:
                return f"<{type(value).__name__} of {len(value)} items>"
            return self._copy_items(value, remaining_depth - 1, sensitivity)
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            return self.copy_value(value.item(), 0, key, parent_sensitivity)
        if type(value).__name__ in ("dtype", "device") or hasattr(type(value), "__members__"):
            return to_json_text(str(value))
        # The `str` of any other object might contain a secret.
        return f"<{type(value).__name__}>"

    def _copy_fields(
        self, fields: Mapping[Any, Any], remaining_depth: int, sensitivity: Sensitivity
    ) -> JsonObject:
        copied: JsonObject = {}
        for index, (key, item) in enumerate(fields.items()):
            name = conversion.convert_name(key)
            # Kubernetes's format for an environment variable: `{"name": "WANDB_API_KEY", "value": X}`.
            is_variable = name == "value" and isinstance(fields.get("name"), str)
            item_key = conversion.convert_name(fields["name"]) if is_variable else name
            if is_secret_name(name):
                name = f"{MASK}{index}"
            copied[name] = self.copy_value(item, remaining_depth, item_key, sensitivity)
        return copied

    def _copy_items(self, items: Iterable[Any], remaining_depth: int, sensitivity: Sensitivity) -> list[Any]:
        """Each item is treated as the key of the next, as in `["--token", X]` or `("token", X)`."""
        copied = []
        key = ""
        for item in items:
            copied.append(self.copy_value(item, remaining_depth, key, sensitivity))
            key = conversion.convert_name(item) if isinstance(item, str) and "=" not in item else ""
        return copied
