"""Validation of records against the field catalog. The `sandbox` fixture applies it to every record."""

from sysmon.schema.fields import load_catalog

FIELDS_BY_PATH = {}
for section in load_catalog():
    for field_path in section.field_paths:
        FIELDS_BY_PATH.setdefault(field_path, {}).update({field.name: field for field in section.fields})


def find_unlisted_fields(record):
    """Return the dotted paths of the record's fields that the catalog doesn't list."""
    specific_fields = {key: value for key, value in record.items() if key not in FIELDS_BY_PATH["*"]}
    return set(_iterate_unlisted_fields(specific_fields, record["type"], None))


def _iterate_unlisted_fields(value, field_path, field):
    """An object without a section lists its keys in its description, or is declared as a map."""
    if isinstance(value, list):
        for entry in value:
            yield from _iterate_unlisted_fields(entry, field_path, field)
    elif isinstance(value, dict) and not (field and field.is_map):
        fields = FIELDS_BY_PATH.get(field_path, {})
        for key, entry in value.items():
            if key in fields:
                yield from _iterate_unlisted_fields(entry, f"{field_path}.{key}", fields[key])
            elif field_path in FIELDS_BY_PATH or not field or f"`{key}`" not in field.description:
                yield f"{field_path}.{key}"
