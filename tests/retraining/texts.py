"""Made-up prose, which a tiny model can learn something of, and in which no passage repeats."""

import json
import random

WORDS = [
    "the",
    "cat",
    "dog",
    "bird",
    "sat",
    "ran",
    "flew",
    "on",
    "under",
    "over",
    "a",
    "my",
    "old",
    "red",
    "small",
    "mat",
    "tree",
    "house",
    "and",
]


def prose(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def json_lines(texts, labels=None):
    rows = ({"text": x} | ({"label": labels[at]} if labels else {}) for at, x in enumerate(texts))
    return "\n".join(map(json.dumps, rows))
