"""The catalog of recorded fields, which is stored in `fields.toml`. A name's suffix determines its unit."""

import sys
from pathlib import Path
from typing import Any, Literal, NamedTuple

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# The first match wins, so `bytes_per_second` precedes `per_second`.
_UNITS_BY_SUFFIX = {
    "bytes_per_second": "bytes/s",
    "per_second": "1/s",
    "bytes": "bytes",
    "seconds": "s",
    "percent": "%",
    "cores": "cores",
    "watts": "W",
    "joules": "J",
    "celsius": "°C",
    "mhz": "MHz",
    "mbps": "Mbit/s",
}


MetricType = Literal["counter", "gauge"]


class Field(NamedTuple):
    name: str
    unit: str | None
    description: str
    metric_type: MetricType = "gauge"  # Applies only to a numeric field.
    is_map: bool = False  # Its keys are data, so the catalog doesn't list them.


class Section(NamedTuple):
    """Fields that occur together at each of `field_paths`.

    A path is a record type followed by nested keys, such as `snapshot.job`. `*` matches every record type.
    """

    field_paths: list[str]
    fields: list[Field]


def load_catalog() -> list[Section]:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return [
        Section(field_paths.split(), [_parse_field(name, entry) for name, entry in table.items()])
        for field_paths, table in tables.items()
    ]


def _parse_field(name: str, entry: str | dict[str, Any]) -> Field:
    if isinstance(entry, str):
        return Field(name, get_unit(name), entry)
    return Field(name, get_unit(name), **entry)


def get_unit(name: str) -> str | None:
    """Return the unit that the suffix of the field `name` denotes, or None if it has no unit."""
    for suffix, unit in _UNITS_BY_SUFFIX.items():
        if name == suffix or name.endswith(f"_{suffix}"):
            return unit
    return None
