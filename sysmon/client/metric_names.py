"""Maps the trainer's metric keys to recorded names, so that two keys never share a name."""

from sysmon.client.once_logger import OnceLogger
from sysmon.protocol.json_values import to_json_text
from sysmon.protocol.limits import MAX_NAME_COUNT, MAX_NAME_LENGTH

# Control characters that keep `{"a": {"b": 1}}` distinct from `{"a/b": 1}`, and `7` from `"7"`.
NESTING_SEPARATOR = "\x00"
_NON_STRING_PREFIX = "\x01"
# A full set of step metrics and a full row. Beyond that, the trainer generates new names as it runs.
_MAX_CACHED_KEYS = 2 * MAX_NAME_COUNT


def encode_key(key: object) -> str:
    """Return `key` as a plain string. `str.__str__` bypasses an override, such as that of a string enum."""
    return str.__str__(key) if isinstance(key, str) else f"{_NON_STRING_PREFIX}{key}"


def format_key(key: str) -> str:
    """Return the name of an encoded key, before truncation and deduplication."""
    return key.replace(NESTING_SEPARATOR, "/").replace(_NON_STRING_PREFIX, "")


class MetricNames:
    """Assigns each key a unique name. On a collision, the later key gets a suffix: `#2`, `#3` and so on."""

    def __init__(self, logger: OnceLogger) -> None:
        self.unchanged_keys: set[object] = set()  # Keys known to equal their names, which can be sent as is.
        self._logger = logger
        self._names: dict[str, str] = {}  # By encoded key.
        self._used_names: set[str] = set()
        self._colliding_names: set[str] = set()

    def get_name(self, key: object) -> str:
        encoded_key = key if type(key) is str else encode_key(key)
        return self._names.get(encoded_key) or self._assign_name(encoded_key)

    def _assign_name(self, key: str) -> str:
        if len(self._names) >= _MAX_CACHED_KEYS:
            self._evict_names()
        name = preferred_name = to_json_text(format_key(key))[:MAX_NAME_LENGTH] or "unnamed"
        index = 1
        while name in self._used_names:
            index += 1
            suffix = f"#{index}"
            name = preferred_name[: MAX_NAME_LENGTH - len(suffix)] + suffix
        if name != preferred_name:
            self._colliding_names.update((name, preferred_name))
            self._logger.warn_once(
                f"collision {preferred_name}",
                f"Two different metric keys have the same name {preferred_name!r}; "
                f"the second is recorded as {name!r}.",
            )
        self._names[key] = name
        self._used_names.add(name)
        if name == key:
            self.unchanged_keys.add(key)
        return name

    def _evict_names(self) -> None:
        """Clear the cache, except for colliding keys: if reassigned in another order, they swap names."""
        collisions = [(key, name) for key, name in self._names.items() if name in self._colliding_names]
        self._names = dict(collisions[:MAX_NAME_COUNT])
        self._used_names = set(self._names.values())
        self._colliding_names = set(self._used_names)
        self.unchanged_keys.clear()
