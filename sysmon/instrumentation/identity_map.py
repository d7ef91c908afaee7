"""Associates state with the script's objects without setting attributes on them."""

from typing import Any, Generic, TypeVar
from weakref import ref

V = TypeVar("V")


class IdentityMap(Generic[V]):
    """A weak-key mapping. Unlike `WeakKeyDictionary`, it never calls a key's `__hash__` or `__eq__`."""

    def __init__(self) -> None:
        self.by_id: dict[int, V] = {}
        self._references: dict[int, ref[object]] = {}

    def get(self, key: object) -> V | None:
        return self.by_id.get(id(key))

    def set(self, key: object, value: V) -> None:
        key_id = id(key)

        def remove_entry(_: object) -> None:
            self.by_id.pop(key_id, None)
            self._references.pop(key_id, None)

        self._references[key_id] = ref(key, remove_entry)
        self.by_id[key_id] = value

    def pop(self, key: object) -> V | None:
        self._references.pop(id(key), None)
        return self.by_id.pop(id(key), None)

    def get_keys(self) -> list[Any]:
        """Return the live keys, oldest first."""
        keys = [reference() for reference in list(self._references.values())]
        return [key for key in keys if key is not None]
