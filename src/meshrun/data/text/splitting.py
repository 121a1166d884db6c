"""Create the splits that text lacks: of documents by their hash, and of one text by position."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from meshrun.data.images.examples import SPLITS
from meshrun.data.images.labels import one_spelling
from meshrun.data.text.listing import NO_LABELS
from meshrun.data.text.spool import Entries, Spool
from meshrun.errors import InputError, some, unknown

TRAIN, VALIDATION, TEST = range(3)
_DIGESTS_AT_A_TIME = 2**18


def lacking(shares: Mapping[str, float], given: set[str]) -> dict[str, float]:
    """The shares of the splits that must be cut from train."""
    if "train" not in given:
        raise InputError("it has no training text. Add a split `train`.")
    missing = {split: share for split, share in shares.items() if split not in given}
    if sum(missing.values()) >= 1:
        raise InputError("validation and test leave nothing to train on. Lower their shares.")
    return missing


def by_position(count: int, missing: Mapping[str, float], what: str) -> dict[str, tuple[int, int]]:
    """The start and the stop of train, and of each split that is cut from its end."""
    test, validation = missing.get("test", 0), missing.get("validation", 0)
    # Rounded, so that 1 - 0.1 - 0.2 is the 0.7 that a script would write.
    edges = [int(round(share, 12) * count) for share in (0, 1 - test - validation, 1 - test, 1)]
    spans = dict(zip(SPLITS, pairwise(edges), strict=True))
    spans = {split: span for split, span in spans.items() if split in ("train", *missing)}
    for split, (start, stop) in spans.items():
        if start == stop:
            raise InputError(
                f"{what} has a length of {count:,}, which leaves the {split} split empty. "
                "Add to it, or change the shares."
            )
    return spans


class ByHash:
    """A document's hash puts it between 0 and 1, as a photo's does.

    Test takes the lower end and validation the upper, so neither depends on the other, nor on any
    other document. Each question is one pass over the spool's entries.
    """

    def __init__(self, spool: Spool, shares: Mapping[str, float]) -> None:
        spelling = one_spelling(spool.labels)
        names = [spelling.get(label, label) for label in spool.labels]
        self.classes = sorted(set(names))
        numbers = {name: number for number, name in enumerate(self.classes)}
        self._numbers = np.array([numbers[name] for name in names] or [0], "<i4")
        self._spool = spool
        self._missing: Mapping[str, float] = {}
        self._moved: dict[int, list[int]] = {}  # digests, by the split that they had to go to
        self.counts = self._count()  # for each split, of each class
        given = {split for split, row in zip(SPLITS, self.counts, strict=True) if row.any()}
        self._missing = lacking(shares, given)
        self._check_classes()
        self.counts = self._count()
        self._keep_every_class()
        for split in self._missing:
            self._fill(SPLITS.index(split))

    def splits(self, entries: Entries) -> NDArray[np.int8]:
        splits: NDArray[np.int8] = entries["split"].copy()
        place, free = entries["digest"] / 2.0**64, splits == TRAIN
        if "validation" in self._missing:
            splits[free & (place >= 1 - self._missing["validation"])] = VALIDATION
        splits[free & (place < self._missing.get("test", 0))] = TEST
        for split, digests in self._moved.items():
            splits[free & np.isin(entries["digest"], np.array(digests, np.uint64))] = split
        return splits

    def members(self, split: int) -> Iterator[Entries]:
        return (entries[self.splits(entries) == split] for entries in self._spool.entries())

    def labels(self, entries: Entries) -> NDArray[np.int32]:
        """Indices into `classes`."""
        return np.asarray(self._numbers[entries["label"]])

    def also_in_train(self, split: int) -> int:
        """How many of the split's documents train has too."""
        if SPLITS[split] in self._missing:  # equal texts have one hash, and so one split
            return 0
        passes = 1 + len(self._spool) // _DIGESTS_AT_A_TIME

        def digests(split: int, part: int) -> NDArray[np.uint64]:
            found = (each[each["digest"] % passes == part] for each in self._spool.entries())
            return np.concatenate([each["digest"][self.splits(each) == split] for each in found])

        return sum(int(np.isin(digests(split, n), digests(TRAIN, n)).sum()) for n in range(passes))

    def warnings(self) -> list[str]:
        moved = sum(map(len, self._moved.values()))
        warnings = [
            f"There are so few texts that {moved} had to go to another split than their hash "
            "says. Those may change split when more are added."
        ] * bool(moved)
        for split in (VALIDATION, TEST):
            if absent := [self.classes[at] for at in np.flatnonzero(self.counts[split] == 0)]:
                warnings.append(
                    f"The {SPLITS[split]} split has no text of {some(absent)}, so its scores say "
                    "nothing of that. Add texts, or raise its share."
                )
        return warnings

    def _count(self) -> NDArray[np.int64]:
        counts = np.zeros((len(SPLITS), len(self.classes) or 1), np.int64)
        for entries in self._spool.entries():
            np.add.at(counts, (self.splits(entries), self.labels(entries)), 1)
        return counts

    def _check_classes(self) -> None:
        trained = self.counts[TRAIN] > 0
        for label, number in enumerate(self._numbers):
            if not trained[number]:
                known = [self.classes[at] for at in np.flatnonzero(trained)]
                raise InputError(
                    f"{self._spool.places[label]}: train has no text of its class: "
                    f"{unknown('class', self.classes[number], known)} Or {NO_LABELS}."
                )

    def _keep_every_class(self) -> None:
        """Of a class that train has lost, the document with the lowest hash goes back to it."""
        if not (lost := self.counts[TRAIN] == 0).any():
            return
        lowest = np.full(len(lost), np.iinfo(np.uint64).max, np.uint64)
        for entries in self._spool.entries():
            free = entries[entries["split"] == TRAIN]
            np.minimum.at(lowest, self.labels(free), free["digest"])
        self._moved[TRAIN] = lowest[lost].tolist()
        self.counts = self._count()

    def _fill(self, split: int) -> None:
        """An empty split gets a document from train, or else from the other split that is cut."""
        others = [at for at in map(SPLITS.index, self._missing) if at != split]
        if not (self.counts[split].any() or any(self._take(split, at) for at in [TRAIN, *others])):
            raise InputError(
                f"it has too few different texts, among {len(self._spool):,}, to give the "
                f"{SPLITS[split]} split one. Add more, give a path for each split, or join "
                "them into one plain file, which is cut by position."
            )

    def _take(self, split: int, donor: int) -> bool:
        """Move the document nearest to the split's end that `donor` can spare, if there is one."""
        pick = min if split == TEST else max
        tried = [digest for digests in self._moved.values() for digest in digests]
        spare = self.counts[donor] > (donor == TRAIN)
        while True:
            digests = (each["digest"][spare[self.labels(each)]] for each in self.members(donor))
            untried = (np.setdiff1d(each, np.array(tried, np.uint64)) for each in digests)
            if not (ends := [int(pick(each[0], each[-1])) for each in untried if len(each)]):
                return False
            tried.append(pick(ends))
            self._moved[split] = tried[-1:]
            if (counts := self._count())[TRAIN].all() and counts[donor].any():
                self.counts = counts
                return True
            del self._moved[split]
