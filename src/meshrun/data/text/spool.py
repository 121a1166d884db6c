"""Documents on disk while their splits are decided, so that memory does not grow with them."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.data.images.examples import SPLITS
from meshrun.data.text.decoding import BLOCK_BYTES
from meshrun.data.text.listing import NO_LABELS
from meshrun.data.text.reading import Batch
from meshrun.errors import InputError
from meshrun.formats.texts import END, digests_of, hasher

MOST_CLASSES = 100_000
# `size` counts the END. `split` is an index into SPLITS, and is train where none is given.
_ENTRY = np.dtype([("digest", "<u8"), ("size", "<i8"), ("label", "<i4"), ("split", "i1")])
_ENTRIES_AT_A_TIME = 2**15
_SPLIT_NUMBERS = {None: 0} | {split: number for number, split in enumerate(SPLITS)}
Entries = NDArray[Any]


class Spool:
    """Their text end to end in one file, and an entry for each in another."""

    def __init__(self, folder: Path, batches: Iterable[Batch]) -> None:
        self._text, self._entries = folder / "text", folder / "entries"
        self.labels: dict[str, int] = {}  # numbered as they come
        self.places: dict[int, str] = {}  # of each label's first document
        self.is_plain = True  # every document is a plain file
        self._seen = np.zeros(sys.maxunicode + 1, bool)
        self._is_labelled: dict[bool, str] = {}  # a file with labels, and one without
        with self._text.open("wb") as text, self._entries.open("wb") as entries:
            begun, size = hasher(), 0
            for batch in batches:
                block = END.join(batch.texts) + END * (not batch.is_unfinished)
                text.write(block)
                self._note_characters(block)
                self.is_plain &= batch.is_plain
                if batch.is_plain:
                    begun.update(batch.texts[0])
                    size += len(block)
                if batch.is_unfinished:
                    continue
                new = self._entries_of(batch)
                if batch.is_plain:
                    new["digest"], new["size"] = np.frombuffer(begun.digest(), "<u8"), size
                    begun, size = hasher(), 0
                else:
                    new["digest"] = digests_of(batch.texts)
                    new["size"] = np.fromiter(map(len, batch.texts), np.int64) + 1
                entries.write(new.tobytes())

    def __len__(self) -> int:
        return self._entries.stat().st_size // _ENTRY.itemsize

    @property
    def alphabet(self) -> str:
        return "".join(map(chr, np.flatnonzero(self._seen)))

    def entries(self) -> Iterator[Entries]:
        with self._entries.open("rb") as stream:
            while len(block := np.fromfile(stream, _ENTRY, _ENTRIES_AT_A_TIME)):
                yield block

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        with self._text.open("rb", buffering=0) as stream:
            for at in range(start, stop, BLOCK_BYTES):
                yield os.pread(stream.fileno(), min(BLOCK_BYTES, stop - at), at)

    def selected(self, choose: Callable[[Entries], NDArray[np.bool_]]) -> Iterator[bytes]:
        """The stream of the chosen documents."""
        start = 0
        for entries in self.entries():
            chosen, edges = choose(entries), np.cumsum(np.append(start, entries["size"]))
            stop = int(edges[-1])
            blocks = self.blocks(start, stop) if chosen.any() else ()
            for at, block in zip(count(start, BLOCK_BYTES), blocks):
                first = np.searchsorted(edges, at, "right") - 1
                last = np.searchsorted(edges, at + len(block))
                sizes = np.diff(edges[first : last + 1].clip(at, at + len(block)))
                yield np.frombuffer(block, np.uint8)[chosen[first:last].repeat(sizes)].tobytes()
            start = stop

    def _note_characters(self, block: bytes) -> None:
        known = np.flatnonzero(self._seen[:128]).astype(np.uint8).tobytes()
        if others := block.translate(None, known + END):
            self._seen[np.frombuffer(others.decode().encode("utf-32-le"), "<u4")] = True

    def _entries_of(self, batch: Batch) -> Entries:
        entries = np.zeros(len(batch.texts), _ENTRY)
        entries["split"] = list(map(_SPLIT_NUMBERS.__getitem__, batch.splits))
        self._is_labelled.setdefault(bool(batch.labels), batch.file)
        if len(self._is_labelled) > 1:
            raise InputError(
                f"{self._is_labelled[False]} has no labels, and {self._is_labelled[True]} has. "
                f"Give it the same column of labels, or leave it out; or {NO_LABELS}."
            )
        if batch.labels:
            if not self.labels.keys() >= set(batch.labels):
                self._note_labels(batch, batch.labels)
            entries["label"] = list(map(self.labels.__getitem__, batch.labels))
        return entries

    def _note_labels(self, batch: Batch, labels: Iterable[str]) -> None:
        for label, line in zip(labels, batch.lines, strict=True):
            number = self.labels.setdefault(label, len(self.labels))
            place = self.places.setdefault(number, f"{batch.file}, line {line}")
            if number >= MOST_CLASSES:
                raise InputError(
                    f"{place}: it is past the limit of {MOST_CLASSES:,} classes. "
                    "Check that label_column names the classes."
                )
