"""A likelihood-ratio test that distinguishes a generated token from a name.

A text is a token if it takes fewer bits as uniformly random characters than under a Markov model of names.
"""

import re
from itertools import accumulate
from math import log2

from sysmon.client.name_model_costs import CLASS_COSTS, LETTER_COSTS

# Shorter credentials are rare, and shorter names carry too little evidence.
MIN_TOKEN_LENGTH = 16
CHARACTER_CLASSES = "aA0-"  # One example of each class, at the class's index.
_LOWERCASE, _UPPERCASE, _DIGIT, _SEPARATOR = range(len(CHARACTER_CLASSES))
LETTER_COUNT = 26
_DIGIT_COUNT = 10
_CLASS_SIZES = {_LOWERCASE: LETTER_COUNT, _UPPERCASE: LETTER_COUNT, _DIGIT: _DIGIT_COUNT}
WORD_START = LETTER_COUNT  # A letter index that stands for the positions before a word.
# The cost tables store each cost as one character: its code is ZERO_COST + bits / COST_UNIT_BITS.
COST_UNIT_BITS = 0.5
ZERO_COST = ord("0")
_DIGIT_BITS = log2(_DIGIT_COUNT)
_BASE64_BITS = 6
# Names consist of abbreviations such as `bs256`, which the model underrates, between separators. Base64 has
# few separators, so each one counts this much against it. `+` is rare in names and gets no margin.
_SEPARATOR_MARGIN_BITS = 2.0
_ALPHANUMERIC_SPAN = re.compile(rf"[A-Za-z0-9]{{{MIN_TOKEN_LENGTH},}}")
_BASE64_SPANS = [re.compile(rf"[A-Za-z0-9{extra}]{{{MIN_TOKEN_LENGTH},}}") for extra in ("+/", "_-")]
_SEGMENT_START = re.compile(r"^|(?<=[+/_-])")


def has_random_token(text: str) -> bool:
    """Return whether `text` contains at least MIN_TOKEN_LENGTH consecutive characters that look random."""
    if any(map(_is_alphanumeric_token, _ALPHANUMERIC_SPAN.findall(text))):
        return True
    return any(_has_base64_suffix(span) for pattern in _BASE64_SPANS for span in pattern.findall(text))


def get_class_index(character: str) -> int:
    """Return the index in CHARACTER_CLASSES of a lowercase letter, a capital, a digit or a separator."""
    if character.islower():
        return _LOWERCASE
    if character.isupper():
        return _UPPERCASE
    return _DIGIT if character.isdigit() else _SEPARATOR


def _is_alphanumeric_token(span: str) -> bool:
    alphabet_size = sum(_CLASS_SIZES[index] for index in set(map(get_class_index, span)))
    return sum(_compute_costs(span)) > len(span) * log2(alphabet_size)


def _has_base64_suffix(span: str) -> bool:
    """A token may follow a prefix such as `glpat-`, so each suffix that starts a segment is tested."""
    if span.isalnum() or not _has_both_cases(span):
        return False
    total_bits = [0.0, *accumulate(_compute_costs(span))]
    starts = (match.start() for match in _SEGMENT_START.finditer(span, 0, len(span) - MIN_TOKEN_LENGTH))
    return any(
        total_bits[-1] - total_bits[start] > (len(span) - start) * _BASE64_BITS
        and _has_both_cases(span[start:])
        for start in starts
    )


def _has_both_cases(text: str) -> bool:
    return text != text.lower() and text != text.upper()


def _compute_costs(span: str) -> list[float]:
    """Return each character's cost in bits: its class given the last two, then its value in that class."""
    costs = []
    class_count = len(CHARACTER_CLASSES)
    older_class = last_class = _SEPARATOR
    older_letter = last_letter = WORD_START
    for character in span:
        class_index = get_class_index(character)
        bits = _decode_cost(CLASS_COSTS[(older_class * class_count + last_class) * class_count + class_index])
        if not character.isalpha() or (character.isupper() and last_class == _LOWERCASE):
            older_letter = last_letter = WORD_START
        if character.isalpha():
            letter = ord(character.lower()) - ord("a")
            context = older_letter * (LETTER_COUNT + 1) + last_letter
            bits += _decode_cost(LETTER_COSTS[context * LETTER_COUNT + letter])
            older_letter, last_letter = last_letter, letter
        elif character.isdigit():
            bits += _DIGIT_BITS
        elif character == "+":
            bits += _BASE64_BITS
        else:
            bits -= _SEPARATOR_MARGIN_BITS
        older_class, last_class = last_class, class_index
        costs.append(bits)
    return costs


def _decode_cost(character: str) -> float:
    return (ord(character) - ZERO_COST) * COST_UNIT_BITS
