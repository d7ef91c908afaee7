"""Masking of config values. A string is masked unless both its shape and its key allow recording it."""

import re
from enum import IntEnum

from sysmon.client.setting_patterns import (
    has_random_segment,
    is_lowercase_name,
    is_ordinary_setting,
    is_special_token,
)

MASK = "***"
_MAX_TEXT_LENGTH = 4096  # Longer text is masked unparsed, which bounds the cost of the patterns.
_MIN_NUMERIC_PASSWORD = 1000  # A PIN has at least four digits.


class Sensitivity(IntEnum):
    """How strictly the strings under a key are masked."""

    NONE = 0  # Any ordinary setting is recorded.
    AMBIGUOUS = 1  # `cache_key` or `comet_key`: only lowercase names and special tokens are recorded.
    TOKEN = 2  # `image_token` or `hub_token`: only special tokens are recorded.
    SECRET = 3  # No string is recorded.


# These patterns match a key that is normalized to `_lowercase_words_`.
_SECRET_KEY = re.compile(
    r"secret|passw(or)?d|passphrase|passcode|credential|webhook|auth(?!or)|authori[sz]ation|(pwd|pass)_$"
    r"|_(pw|pwd|pat|sk|ak|sas|jwt|dsn|otp|creds?|bearer|cookies?|login)_"
    r"|(api|access|private|signing|ssh|license|master|wandb|account|encryption)_?key"
    r"|(openai|anthropic|comet|neptune|aws|azure|gcp|github|hub)_?key"
)
_TOKEN_KEY = re.compile(r"tokens?_$|token_(value|str|string)_$")
_VOCABULARY_KEY = re.compile(r"_(bos|eos|pad|unk|sep|cls|class|mask|start|end|stop|special)_tokens?_$")
_AMBIGUOUS_KEY = re.compile(r"(key|token)s?_|_(pass|pin|session|sig|signature|salt)_")
_NUMERIC_SECRET_KEY = re.compile(
    r"(passw(or)?d|passphrase|passcode|secret|_pwd|_pw|_pin|(api|access|auth|secret)_?(key|token))_$"
)
_REVISION_KEY = re.compile(r"_(commit|revision|sha|hash|checksum)_$")
_REVISION = re.compile(r"[0-9a-f]{7,64}")
_DECIMAL = re.compile(r"[0-9]{1,8}(\.[0-9]{1,8})+")
_SHORT_OPTION = re.compile(r"-[A-Za-z]")  # Such as `-p`, which does not say what its value is.
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+:]{0,31}://)(?P<user>[^?#]*@)?(?P<host>[^/?#]*)(?P<remainder>.*)", re.S
)
_HOST = re.compile(r"[\w.-]*(:[0-9]{1,5})?")
# `--name value`, `name=value` or `"name": value`; failing that, any other word.
_ASSIGNMENT_OR_WORD = re.compile(
    r"""(?P<name>--?[A-Za-z][\w.-]*(?= +[^\s=-])|[+~-]{0,2}[A-Za-z][\w./-]*(?= *=|: )|"[\w.-]+"(?=:))"""
    r"""(?P<separator> *[=:] *| +)(?P<value>"[^"]*"|'[^']*'|[^\s;]*[^\s;,}])|[^\s{]+"""
)


def get_sensitivity(key: str) -> Sensitivity:
    """Classify a config key, an environment variable's name or a command-line option."""
    normalized_key = _normalize_key(key)
    if _SECRET_KEY.search(normalized_key) or _SHORT_OPTION.fullmatch(key):
        return Sensitivity.SECRET
    if _TOKEN_KEY.search(normalized_key) and not _VOCABULARY_KEY.search(normalized_key):
        return Sensitivity.TOKEN
    return Sensitivity.AMBIGUOUS if _AMBIGUOUS_KEY.search(normalized_key) else Sensitivity.NONE


def is_numeric_secret(key: str, value: int) -> bool:
    """Return whether `value` is a password that a config parser read as an integer."""
    return value >= _MIN_NUMERIC_PASSWORD and _NUMERIC_SECRET_KEY.search(_normalize_key(key)) is not None


def is_secret_name(name: str) -> bool:
    """Return whether a dictionary key itself contains a credential."""
    return has_random_segment(name) or ("://" in name and _redact_url(name) != name)


def redact_string(text: str, key: str, sensitivity: Sensitivity) -> str:
    """Return `text` with MASK in place of every part that is not recognized as an ordinary setting."""
    if len(text) > _MAX_TEXT_LENGTH:
        return MASK
    if _is_recordable(text, key, sensitivity):
        return text
    if sensitivity != Sensitivity.NONE:
        return MASK
    return _redact_url(text) if _URL.match(text) else _redact_assignments(text)


def _normalize_key(key: str) -> str:
    """Convert `apiKey` or `API-KEY` to `_api_key_`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+", "_", f"_{key}_").lower()


def _is_recordable(text: str, key: str, sensitivity: Sensitivity) -> bool:
    if sensitivity == Sensitivity.SECRET:
        return not text
    if is_special_token(text) or _DECIMAL.fullmatch(text):
        return True
    if sensitivity != Sensitivity.NONE:
        return sensitivity == Sensitivity.AMBIGUOUS and is_lowercase_name(text)
    if _REVISION.fullmatch(text) and _REVISION_KEY.search(_normalize_key(key)):
        return True
    # In a phrase such as `Bearer abc` or `-p abc`, each word is the key of the next.
    leading_words = re.split(r"[ :,]+", text)[:-1]
    return is_ordinary_setting(text) and not any(map(get_sensitivity, leading_words))


def _redact_url(url: str) -> str:
    """Keep the scheme, the host and an ordinary path. Credentials, query and fragment are masked."""
    match = _URL.fullmatch(url)
    if not match:
        return MASK
    scheme, host, remainder = match.group("scheme", "host", "remainder")
    # A remaining `@` may end a password that contains `?` or `#`, so `host` may be a part of it.
    if not _HOST.fullmatch(host) or has_random_segment(host) or "@" in remainder:
        return scheme + MASK
    path = re.split(r"[?#]", remainder)[0]
    query = "" if path == remainder else remainder[len(path)] + MASK
    # The path of an HTTP URL can be a credential, as a webhook's is.
    may_be_credential = scheme.startswith("http") and (path != path.lower() or "hook" in host + path)
    if may_be_credential or not _is_recordable(path, "", Sensitivity.NONE):
        path = f"/{MASK}"
    user = f"{MASK}@" if match["user"] else ""
    return scheme + user + host + path + query


def _redact_assignments(text: str) -> str:
    """Reduce a command line or serialized config to its ordinary assignments and decimal numbers."""
    parts: list[str] = []
    for match in _ASSIGNMENT_OR_WORD.finditer(text):
        part = _redact_assignment_or_word(match)
        if part != MASK or parts[-1:] != [MASK]:  # Consecutive masks are merged.
            parts.append(part)
    return " ".join(parts) or MASK


def _redact_assignment_or_word(match: re.Match[str]) -> str:
    name = match["name"]
    if not name or has_random_segment(name):
        return match[0] if _DECIMAL.fullmatch(match[0]) else MASK
    value = match["value"].strip("\"'")
    is_number = value.isascii() and value.isdigit() and not is_numeric_secret(name, int(value))
    sensitivity = get_sensitivity(name)
    if is_number and sensitivity != Sensitivity.SECRET:  # As in `--max_tokens 512`.
        sensitivity = Sensitivity.NONE
    if _is_recordable(value, name, sensitivity):
        return match[0]
    return name + match["separator"] + MASK
