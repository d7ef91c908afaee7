"""Static types of the records and of the other JSON objects that cross a package boundary.

`fields.toml` describes the fields. Import these modules under `TYPE_CHECKING` only, because creating the
classes would add to the start time of every process. A class whose name starts with `_Required` holds the
required keys of the class after it: Python 3.10 has no `NotRequired`.
"""
