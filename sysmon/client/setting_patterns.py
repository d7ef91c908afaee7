"""An allowlist of the string shapes that ordinary settings have: names, paths, versions and short phrases."""

import re

from sysmon.client.name_model import has_random_token

# Longer strings are documents or encoded data. PATH_MAX is larger, but real paths are not.
MAX_SETTING_LENGTH = 512
_MAX_WORD_LENGTH = 20  # "internationalization".
_MAX_ACRONYM_LENGTH = 12  # AWS access key IDs are 20 uppercase characters.
_MAX_DIGITS = 14  # A timestamp, YYYYMMDDhhmmss.
# A segment within both limits is too short for a generated credential: `fp16`, `8x7B`, `Seq2SeqLM`.
_SHORT_SEGMENT_LENGTH = 10
_SHORT_SEGMENT_RUN_COUNT = 5
# Names consist mostly of words, while random base62 text changes character class every two characters.
_MAX_NON_WORD_RUN_COUNT = 3
_MIN_WORD_FRACTION = 0.5
_MIN_WORD_LENGTH = 3  # Shorter runs of letters are frequent in random text.
_MAX_RARE_PAIR_FRACTION = 0.2  # One in a compound word, such as `efficientnet`; random text has 0.5.
_ALLOWED_RARE_PAIR_COUNT = 4  # Whatever the length, for acronyms such as `vqgan` and `fsdp`.
_MAX_CASE_CHANGE_COUNT = 2  # Changes of case that start no word or version. `ConvNeXt` has two.

# `:` and `@` must not introduce a name: `cuda:0` and `recall@10` match, `user:password` does not.
_SETTING_CHARACTERS = re.compile(r"(?:[\w./ +,*~%|'(){}\[\]<>-]|[:@](?=[\d\]-]))*")
_SEGMENT = re.compile(r"[A-Za-z0-9]+")
# A run is a lowercase or capitalized word, an acronym or a number.
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_CASE_CHANGE = re.compile(r"[a-z][A-Z](?![a-z]{2}|[0-9]{1,2}(?![A-Za-z]))|[A-Z][A-Z][a-z](?![a-z])")
_HEXADECIMAL_ID = re.compile(r"(?![0-9]+$)[0-9a-f]{12,}", re.IGNORECASE)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-", re.IGNORECASE)
# For each letter, its common successors. These pairs cover 98% of those in the words of Python's standard
# library, and about half of those in random text.
_SUCCESSORS = (
    "a:bcdfgiklmnprstuvwxy b:acdeijloprsuy c:acdehiklmoprstuvy d:abcdefilmnoprstuvy "
    "e:abcdefgiklmnopqrstuvwxy f:acdefiloprstuy g:aceghilmnorstu h:adeilnorstu i:abcdefgklmnoprstvxz "
    "j:eou k:aegilnsw l:acdefilnopstuvy m:abdeilmopstu n:acdefghiklmnoprstuvy o:abcdefgiklmnoprstuvwx "
    "p:acdefhiklnoprstuy q:u r:abcdefgiklmnoprstuvwy s:abcdefghiklmnoprstuvwy t:abcdefhilmnoprstuvwy "
    "u:abcdefgilmnoprst v:aeio w:adehinors x:aceilpt y:eilmnopst z:eio "
)
_COMMON_PAIRS = frozenset(
    letter + successor
    for letter, successors in (entry.split(":") for entry in _SUCCESSORS.split())
    for successor in successors
)
_SPECIAL_TOKEN = re.compile(r"<[^\s<>]{1,32}>|\[[A-Za-z_]{1,16}\]|[\W_]{0,8}")
_LOWERCASE_NAME = re.compile(r"([a-z]+|[a-z]{1,3}[0-9]{1,2})([_./-]([a-z]+|[a-z]{0,3}[0-9]{1,2}))*")


def is_ordinary_setting(text: str) -> bool:
    """Return whether `text` is made of words, numbers and separators, and has no random-looking segment."""
    return (
        len(text) <= MAX_SETTING_LENGTH
        and _SETTING_CHARACTERS.fullmatch(text) is not None
        and not has_random_segment(text)
    )


def is_lowercase_name(text: str) -> bool:
    """Return whether `text` looks like a dictionary key, such as `image`, `v1` or `val/top1`."""
    return is_ordinary_setting(text) and _LOWERCASE_NAME.fullmatch(text) is not None


def is_special_token(text: str) -> bool:
    """Return whether `text` looks like a tokenizer's marker, such as `<s>`, `[MASK]` or `###`."""
    return _SPECIAL_TOKEN.fullmatch(text) is not None and not has_random_segment(text)


def has_random_segment(text: str) -> bool:
    """Return whether `text`, or an alphanumeric segment of it, looks generated rather than chosen."""
    if _UUID.search(text) or not all(map(_is_name_segment, _SEGMENT.findall(text))):
        return True
    # Separators can split a base64 token into segments that are each short enough to pass.
    if len(_CASE_CHANGE.findall(text)) > _MAX_CASE_CHANGE_COUNT:
        return True
    letter_runs = [run for run in _RUN.findall(text) if not run.isdigit()]
    allowed_count = max(_ALLOWED_RARE_PAIR_COUNT, _MAX_RARE_PAIR_FRACTION * sum(map(len, letter_runs)))
    return sum(map(_count_rare_pairs, letter_runs)) > allowed_count or has_random_token(text)


def _is_name_segment(segment: str) -> bool:
    if segment.isdigit():
        return len(segment) <= _MAX_DIGITS
    if _HEXADECIMAL_ID.fullmatch(segment):
        return False
    runs = _RUN.findall(segment)
    if len(segment) <= _SHORT_SEGMENT_LENGTH and len(runs) <= _SHORT_SEGMENT_RUN_COUNT:
        return True
    words = [run for run in runs if _is_word(run)]
    has_few_other_runs = len(runs) - len(words) <= _MAX_NON_WORD_RUN_COUNT
    return has_few_other_runs and sum(map(len, words)) >= _MIN_WORD_FRACTION * len(segment)


def _is_word(run: str) -> bool:
    max_length = _MAX_ACRONYM_LENGTH if run.isupper() else _MAX_WORD_LENGTH
    if not run.isalpha() or not _MIN_WORD_LENGTH <= len(run) <= max_length:
        return False
    return _count_rare_pairs(run) <= _MAX_RARE_PAIR_FRACTION * len(run)


def _count_rare_pairs(run: str) -> int:
    letters = run.lower()
    return sum(letters[index : index + 2] not in _COMMON_PAIRS for index in range(len(letters) - 1))
