"""Storage of recordings: writing, rotation, reading and following."""
