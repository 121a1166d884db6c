"""Class names that were probably not meant as they stand."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from meshrun.data.images.split_names import plain_split
from meshrun.errors import some

_WHOLE = re.compile(r"(-?\d+)(?:[.,]0+)?")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?%?")
_MISSING = re.compile(r"nan|n/?a|<na>|null|-?inf(inity)?|\?|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_MANY_CLASSES = 20


def one_spelling(labels: Iterable[str]) -> dict[str, str]:
    """`1.0` becomes `1` where a table has both, as after a join in pandas.

    A table that has only `1.0` keeps it, since its models know the class by that name.
    """
    matches = {label: _WHOLE.fullmatch(label) for label in set(labels) - {""}}
    whole = {label: match[1] for label, match in matches.items() if match}
    are_numbers = len(whole) == len(matches)
    return whole if are_numbers and len(set(whole.values())) < len(whole) else {}


def doubts(labels: Iterable[str], noun: str = "photo") -> list[str]:
    """What to warn of, given each example's label, or their Counter. Each of these may be meant."""
    counts = Counter(labels)
    classes = sorted(counts)
    found = [_spellings(classes), _measurements(counts), _several(classes, noun), _splits(classes)]
    if missing := [name for name in classes if _MISSING.fullmatch(name)]:
        found.append(f"{some(missing)} is a class. If it means no label, leave the cell blank.")
    return list(filter(None, found))


def _spellings(classes: Sequence[str]) -> str | None:
    first: dict[str, str] = {}
    for label in classes:
        plain = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".,;").split())
        if whole := _WHOLE.fullmatch(plain):
            plain = whole[1].lstrip("0")
        if (other := first.setdefault(plain, label)) != label:
            return f"{other!r} and {label!r} are two classes. If they are one, spell them alike."
    return None


def _measurements(counts: Counter[str]) -> str | None:
    numbers = sorted(name for name in counts if not _MISSING.fullmatch(name))
    if not all(map(_NUMBER.fullmatch, numbers)):
        return None
    fractions = [name for name in numbers if not _WHOLE.fullmatch(name)]
    values = [int(match[1][:18]) for name in numbers if (match := _WHOLE.fullmatch(name))]
    # Numbered classes start at 0 or 1, have no gaps, and are seldom as uneven as ages are.
    is_numbering = values and min(values) in (0, 1) and max(values) <= len(values)
    rare = sum(counts[name] < 3 for name in numbers)
    is_scattered = 2 * rare > len(numbers) or (not is_numbering and rare)
    if not fractions and not (len(numbers) > _MANY_CLASSES and is_scattered):
        return None
    return (
        f"The labels look like measurements: {some(fractions or numbers)}. Each value is a class "
        "of its own, and their order is not learnt. Put them into a few ranges."
    )


def _several(classes: Sequence[str], noun: str) -> str | None:
    parts = {name: set(re.findall(r"[^\s,;|+/\[\]'\"]+", name)) for name in classes}
    words, alone = set().union(*parts.values()), set(classes)
    joined = [name for name in classes if len(parts[name]) > 1 and not _NUMBER.fullmatch(name)]
    # Names such as "red fox" have more words than classes, and combinations have fewer.
    combined = len(words) < len(classes)
    suspects = [n for n in joined if combined or parts[n] <= alone or re.search(r"[|;]|^\[", n)]
    if not suspects:
        return None
    return (
        f"Some labels look like several in one: {some(suspects)}. A {noun} has one class, so "
        "each combination is a class of its own."
    )


def _splits(classes: Sequence[str]) -> str | None:
    """`train` is a common class, and so is `valid` beside `invalid`."""
    named = [name for name in classes if plain_split(name)]
    usual = {"train"} | ({"valid"} if "invalid" in map(str.lower, classes) else set())
    if not set(map(str.lower, named)) - usual:
        return None
    return (
        f"{some(named)} is taken for a class, though it is the name of a split. "
        "A split's folder holds a folder for each class."
    )
