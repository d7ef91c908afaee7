"""Formats the comparison of two runs as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.protocol.note_codes import list_notes
from sysmon.views.tables import Table

if TYPE_CHECKING:
    from sysmon.schema.record_types.comparison import (
        ComparisonDocument,
        ComparisonOutcome,
        MetricDifference,
        ValuePair,
    )

METRIC_TITLES = {
    "samples_per_second": "samples/s",
    "steps_per_second": "steps/s",
    "step_mean_seconds": "mean step time",
    "data_wait_percent": "data wait",
    "memory_peak_bytes": "peak memory",
    "gpu_memory_peak_bytes": "peak GPU memory",
    "gpu_energy_joules": "GPU energy",
    "gpu_energy_per_sample_joules": "GPU energy per sample",
    "duration_seconds": "wall time",
}
_OUTCOME_LABELS: dict[ComparisonOutcome, str] = {
    "within_variation": "within normal variation",
    "inconclusive": "inconclusive (insufficient data)",
    "only_in_warm_up": "only during warm-up",
    "other_batch_size": "batch size differs",
}


def format_comparison(comparison: ComparisonDocument) -> str:
    """Return the text that `sysmon compare` prints."""
    sections = [
        _format_run_headings(comparison),
        _format_metric_table(comparison),
        _format_table("findings", _build_finding_rows(comparison), "No findings in either run."),
        _format_table("config", _build_config_rows(comparison["config"]), "No config differences recorded."),
        _format_table(
            "hardware",
            _build_hardware_rows(comparison["hardware"]),
            "No hardware differences recorded.",
        ),
    ]
    if comparison["regressions"]:
        titles = [METRIC_TITLES.get(name, name) for name in comparison["regressions"]]
        sections.append([f"REGRESSION in {', '.join(titles)}."])
    return "\n\n".join("\n".join(map(formatting.escape_unprintable, lines)) for lines in sections)


def _format_run_headings(comparison: ComparisonDocument) -> list[str]:
    headings = []
    notes = []
    for label, run in (("A", comparison["a"]), ("B", comparison["b"])):
        headings.append(f"{label}  {run['run']} ({run['file']}, {run['run_id']}): {run['verdict']}")
        notes += [f"{label}  {note}" for note in list_notes(run)]
    return headings + notes


def _format_metric_table(comparison: ComparisonDocument) -> list[str]:
    title = f"in {comparison['phase']}" if comparison["phase"] else ""
    return Table(
        titles=[title, "A", "B", "change", ""],
        is_text=[True, False, False, False, True],
        rows=[_build_metric_row(name, difference) for name, difference in comparison["figures"].items()],
    ).format_lines()


def _build_metric_row(name: str, difference: MetricDifference) -> list[str]:
    change = difference["change_percent"]
    variation = difference["variation_percent"]
    outcome = difference["outcome"]
    unit = " points" if name.endswith("percent") else "%"
    outcome_label = _OUTCOME_LABELS.get(outcome, outcome) if outcome else ""
    if outcome in ("better", "worse", "within_variation") and variation is not None:
        outcome_label += f" (+/-{variation:.1f}{unit})"
    return [
        METRIC_TITLES[name],
        formatting.format_field_value(name, difference["a"]),
        formatting.format_field_value(name, difference["b"]),
        formatting.UNKNOWN_TEXT if change is None else f"{round(change, 1) or 0.0:+.1f}{unit}",
        outcome_label,
    ]


def _build_finding_rows(comparison: ComparisonDocument) -> list[list[str]]:
    severities_a = {finding["kind"]: finding["severity"] for finding in comparison["a"]["findings"]}
    severities_b = {finding["kind"]: finding["severity"] for finding in comparison["b"]["findings"]}
    return [
        [
            kind,
            severities_a.get(kind, formatting.UNKNOWN_TEXT),
            severities_b.get(kind, formatting.UNKNOWN_TEXT),
        ]
        for kind in severities_a | severities_b
    ]


def _build_config_rows(differences: dict[str, ValuePair]) -> list[list[str]]:
    return [
        [formatting.truncate_text(cell) for cell in (name, pair["a"], pair["b"])]
        for name, pair in differences.items()
    ]


def _build_hardware_rows(differences: dict[str, ValuePair]) -> list[list[str]]:
    rows = []
    for name, pair in differences.items():
        values = [formatting.format_field_value(name, value) for value in (pair["a"], pair["b"])]
        rows.append([formatting.format_field_label(name), *map(formatting.truncate_text, values)])
    return rows


def _format_table(title: str, rows: list[list[str]], empty_message: str) -> list[str]:
    if not rows:
        return [empty_message]
    return Table(titles=[title, "A", "B"], is_text=[True, True, True], rows=rows).format_lines()
