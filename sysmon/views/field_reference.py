"""Generates docs/fields.md from the field catalog."""

from sysmon.schema.fields import Field, load_catalog

_PAGE_HEADER = """\
# Fields

`make docs` generates this page from `sysmon/schema/fields.toml`. Each heading lists where its fields
appear: a record type, followed by nested keys. A counter is cumulative: the usage over an
interval is the difference between its values.
"""


def render_field_reference() -> str:
    """Return the page as Markdown."""
    lines = [_PAGE_HEADER]
    for field_paths, fields in load_catalog():
        heading = "Every record" if field_paths == ["*"] else ", ".join(f"`{path}`" for path in field_paths)
        lines += [f"## {heading}", "", "| Field | Unit | Meaning |", "|---|---|---|"]
        lines += [*map(_format_row, fields), ""]
    return "\n".join(lines)


def _format_row(field: Field) -> str:
    unit = field.unit or ""
    if field.metric_type == "counter":
        unit = f"{unit} (counter)".lstrip()
    return f"| `{field.name}` | {unit} | {field.description} |"


if __name__ == "__main__":
    print(render_field_reference(), end="")
