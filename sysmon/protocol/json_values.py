"""Converts numbers and strings to values that JSON can represent."""

from typing import Any, Literal, TypeAlias

NON_FINITE_STRINGS = ("NaN", "Infinity", "-Infinity")
# An object whose keys are data, such as a config, or a message on the trainer side.
JsonObject: TypeAlias = dict[str, Any]


def to_json_number(value: float) -> float | Literal["NaN", "Infinity", "-Infinity"]:
    """Return `value`, or one of NON_FINITE_STRINGS, which `float` can parse.

    JSON has no NaN or infinity, and orjson would encode them as null.
    """
    if value - value == 0:  # Finite. Unlike `isfinite`, this needs no call and accepts any int.
        return value
    if value != value:
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"


def to_json_text(text: str) -> str:
    """Replace surrogates with `?`. They occur in file names and arguments that are not valid UTF-8."""
    return text.encode(errors="replace").decode()
