"""Derives file names from user-defined text, which must never determine a path."""

import re

_MAX_STEM_LENGTH = 64  # Well below NAME_MAX, which leaves space for a suffix.


class FileNameAllocator:
    """Allocates names that are unique, even on a case-insensitive file system."""

    def __init__(self, *reserved_names: str) -> None:
        self._allocated_names = set(reserved_names)

    def allocate_name(self, text: str) -> str:
        """Return a new name that resembles `text`, with only ASCII letters, digits, `_` and `-`."""
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:_MAX_STEM_LENGTH].strip("_-") or "unnamed"
        name = stem
        suffix_number = 1
        while name.lower() in self._allocated_names:
            suffix_number += 1
            name = f"{stem}-{suffix_number}"
        self._allocated_names.add(name.lower())
        return name
