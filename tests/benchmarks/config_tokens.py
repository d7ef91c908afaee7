"""Measures how often `config=` records a random token or masks a name, on inputs that its model hasn't seen.

With `--train`, it regenerates sysmon/client/name_model_costs.py instead.
"""

import random
import re
import string
import sys
import sysconfig
import textwrap
import zlib
from collections import Counter
from importlib.util import find_spec
from itertools import product
from math import log2
from pathlib import Path

from sysmon.client import name_model, name_model_costs
from sysmon.client.config_redaction import redact_config
from sysmon.client.once_logger import OnceLogger

TOKENS_PER_ALPHABET = 45_000
ALPHABETS = {
    "hex": "0123456789abcdef",
    "lowercase": string.ascii_lowercase,
    "letters": string.ascii_letters,
    "base32": string.ascii_uppercase + "234567",
    "base36": string.ascii_lowercase + string.digits,
    "base62": string.ascii_letters + string.digits,
    "base64": string.ascii_letters + string.digits + "+/",
    "base64url": string.ascii_letters + string.digits + "-_",
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
MODEL_ID = re.compile(
    r'(?:from_pretrained\(\s*"|huggingface\.co/(?!papers|docs|datasets|blog|spaces|api)|checkpoint="|model=")'
    r"([\w.-]+/[\w.-]*\w)"
)
CLASS_NAME = re.compile(r"^class (\w+)", re.M)
# Smoothing. Names join words without a separator, so any trigram falls back on its bigram in part.
BIGRAM_FRACTION, UNIGRAM_FRACTION, TRIGRAM_PRIOR_COUNT, CLASS_PRIOR_COUNT = 0.2, 0.03, 50, 0.002
NAME_WORD_WEIGHT = 3  # As much as a word that occurs in eight source files.
MAX_COST = ord("Z") - name_model.ZERO_COST


def get_package_directory(name):
    return Path(find_spec(name).origin).parent


def read_sources(directory):
    for path in sorted(directory.rglob("*.py")):
        if {"site-packages", "test", "encodings"}.isdisjoint(path.relative_to(directory).parts):
            yield path.read_text(errors="ignore")


def collect_names(is_training):
    """Return half of the names. Those with the same owner, prefix or directory are in the same half."""
    directories = [get_package_directory(name) for name in ("transformers", "keras", "lightning")]
    sources = [source for directory in directories for source in read_sources(directory)]
    paths = {path.relative_to(root.parent) for root in directories for path in root.rglob("*.py")}
    groups = {
        "model ids": {name: name.split("/")[0] for source in sources for name in MODEL_ID.findall(source)},
        "class names": {name: name[:5] for source in sources for name in CLASS_NAME.findall(source)},
        "paths": {f"/data/{path}": str(path.parent) for path in paths},
    }
    return {
        kind: sorted(name for name, group in names.items() if zlib.crc32(group.encode()) % 2 == is_training)
        for kind, names in groups.items()
    }


def train_letter_model(names):
    """Yield each letter's probability after each two letters, where `^` precedes a word."""
    file_counts = Counter()
    for directory in (Path(sysconfig.get_path("stdlib")), get_package_directory("torch")):
        for source in read_sources(directory):
            file_counts.update({word.lower() for word in WORD.findall(source)})
    weights = Counter({word: log2(count) for word, count in file_counts.items()})
    for word in {word.lower() for kind in names.values() for name in kind for word in WORD.findall(name)}:
        weights[word] += NAME_WORD_WEIGHT
    counts = Counter()
    for word, weight in weights.items():
        for index, length in product(range(len(word)), range(4)):
            counts[f"^^{word}"[index + 3 - length : index + 3]] += weight
    letters = string.ascii_lowercase
    for older, last in product(letters + "^", repeat=2):
        bigram_total = sum(counts[last + letter] for letter in letters)
        trigram_total = sum(counts[older + last + letter] for letter in letters) + TRIGRAM_PRIOR_COUNT
        for letter in letters:
            bigram = (1 - UNIGRAM_FRACTION) * counts[last + letter] / bigram_total
            bigram += UNIGRAM_FRACTION * counts[letter] / counts[""]
            trigram = (counts[older + last + letter] + TRIGRAM_PRIOR_COUNT * bigram) / trigram_total
            yield (1 - BIGRAM_FRACTION) * trigram + BIGRAM_FRACTION * bigram


def train_class_model(names):
    """Yield each character class's probability after each two classes. Each kind of name weighs the same."""
    counts, indexes = Counter(), range(len(name_model.CHARACTER_CLASSES))
    for kind in names.values():
        for name in kind:
            classes = tuple(map(name_model.get_class_index, f"--{name}"))
            for index in range(len(name)):
                counts[classes[index : index + 3]] += 1 / len(kind)
    for context in product(indexes, repeat=2):
        smoothed = [counts[(*context, index)] + CLASS_PRIOR_COUNT for index in indexes]
        yield from (count / sum(smoothed) for count in smoothed)


def encode_costs(probabilities):
    costs = (
        min(MAX_COST, round(-log2(probability) / name_model.COST_UNIT_BITS)) for probability in probabilities
    )
    return "".join(chr(name_model.ZERO_COST + cost) for cost in costs)


def write_model():
    names = collect_names(is_training=True)
    letter_lines = textwrap.wrap(encode_costs(train_letter_model(names)), 4 * name_model.LETTER_COUNT)
    Path(name_model_costs.__file__).write_text(
        '"""Generated for `name_model` by `python -m tests.benchmarks.config_tokens --train`."""\n\n'
        f'CLASS_COSTS = "{encode_costs(train_class_model(names))}"\n'
        "LETTER_COSTS = (\n" + "".join(f'    "{line}"\n' for line in letter_lines) + ")\n"
    )


def count_recorded(texts):
    return sum(redact_config({"extra": text}, OnceLogger()) == {"extra": text} for text in texts)


def print_rates():
    generator = random.Random(2)
    for name, alphabet in ALPHABETS.items():
        lengths = (16 + index % 9 for index in range(TOKENS_PER_ALPHABET))
        recorded_count = count_recorded("".join(generator.choices(alphabet, k=length)) for length in lengths)
        print(f"{name} tokens of 16 to 24 characters: {recorded_count} of {TOKENS_PER_ALPHABET} recorded")
    for kind, names in collect_names(is_training=False).items():
        print(f"{kind}: {len(names) - count_recorded(names)} of {len(names)} masked")


if __name__ == "__main__":
    if "--train" in sys.argv:
        write_model()
    else:
        print_rates()
