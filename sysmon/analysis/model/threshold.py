"""A named constant that a rule compares measurements with. docs/thresholds.md lists them all."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

MIB = 1 << 20
GIB = 1 << 30


class Threshold(NamedTuple):
    value: float
    # A "fraction" is in the range 0 to 1, a "percent" in 0 to 100, and a "factor" multiplies another value.
    unit: Literal["bytes", "cores", "count", "factor", "fraction", "percent", "seconds", "threads"]
    reason: str  # What is compared with `value`, and why.


def collect_thresholds(namespace: Mapping[str, object]) -> dict[str, Threshold]:
    """Return the thresholds in a module's `namespace` by name, in order of definition."""
    return {name: value for name, value in namespace.items() if isinstance(value, Threshold)}
