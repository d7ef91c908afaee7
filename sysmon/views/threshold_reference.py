"""Generates the manual's threshold reference from the rules."""

from collections.abc import Mapping

from sysmon import formatting
from sysmon.analysis.model import finding, window_tracker
from sysmon.analysis.model.rule import Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds
from sysmon.analysis.rules import RULES

_PAGE_HEADER = """\
# Thresholds

`make docs` generates this page from `sysmon/analysis/rules/`.
Findings of equal severity are shown in this order.
"""
_SCHEDULE_DESCRIPTIONS = {
    Schedule.EVERY_RECORD: "Checked for every record.",
    Schedule.EVERY_SAMPLE: "Checked for every record, or at least every 10 seconds in a long run.",
    Schedule.PERIODIC: "Checked every 5 seconds to 5 minutes, depending on the run's age, and at its end.",
}


def render_threshold_reference() -> str:
    lines = [_PAGE_HEADER]
    for rule in RULES.values():
        lines += [f"## `{rule.kind}`", "", f"{rule.description} {_SCHEDULE_DESCRIPTIONS[rule.schedule]}", ""]
        lines += _format_table(rule.thresholds)
    lines += ["## Windows", "", "These apply to the rules that measure over a window of the run.", ""]
    lines += _format_table(collect_thresholds(vars(finding) | vars(window_tracker)))
    return "\n".join(lines)


def _format_table(thresholds: Mapping[str, Threshold]) -> list[str]:
    if not thresholds:
        return []
    rows = [
        f"| `{name}` | {_format_value(threshold)} | {threshold.reason} |"
        for name, threshold in thresholds.items()
    ]
    return ["| Threshold | Value | Meaning and reason |", "|---|---|---|", *rows, ""]


def _format_value(threshold: Threshold) -> str:
    value = threshold.value
    match threshold.unit:
        case "bytes":
            return formatting.format_bytes(value)
        case "fraction":
            return f"{100 * value:g}%"
        case "percent":
            return f"{value:g}%"
        case "seconds":
            return f"{value:g} s"
        case "count" | "factor":
            return f"{value:g}"
    return f"{value:g} {threshold.unit}"


if __name__ == "__main__":
    print(render_threshold_reference(), end="")
