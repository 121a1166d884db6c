"""Write a listing's text as a prepared data set."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshrun.config.workspace import Workspace
from meshrun.data.images.examples import SPLITS
from meshrun.data.images.labels import doubts
from meshrun.data.text.columns import Columns
from meshrun.data.text.listing import Listing
from meshrun.data.text.reading import Reader
from meshrun.data.text.splitting import ByHash, by_position, lacking
from meshrun.data.text.spool import Spool
from meshrun.formats.array_writing import Checksums, npy_header
from meshrun.formats.prepared import DIGESTS, PreparedData, check_free, digest_of
from meshrun.formats.text_writing import write_text
from meshrun.formats.texts import END


class Described(NamedTuple):
    """What was written, for manifest.json and origin.json."""

    manifest: dict[str, Any]
    origin: dict[str, Any]


class _Stream(NamedTuple):
    blocks: Iterable[bytes]
    size: int


def write_listing(
    listing: Listing,
    columns: Columns,
    shares: Mapping[str, float],
    workspace: Workspace,
    folder: Path,
    earlier: PreparedData | None,
) -> Described:
    needed = 2 * sum(each.file.size for each in listing.files)
    check_free(workspace.root, needed, "Make room, or use less text.")
    with workspace.scratch() as scratch:
        spool = Spool(scratch, Reader(listing, columns).batches())
        is_one_text = _is_one_text(spool, listing)
        classes, labels, repeated = (
            list[str](),
            dict[str, Checksums](),
            dict.fromkeys(SPLITS[1:], 0),
        )
        if is_one_text:
            streams = _cut_by_position(spool, listing, shares)
        else:
            cut = ByHash(spool, shares)
            streams = {split: _members(spool, cut, at) for at, split in enumerate(SPLITS)}
            repeated = {split: cut.also_in_train(SPLITS.index(split)) for split in repeated}
            if classes := cut.classes:
                labels = dict(_write_labels(cut, at, folder) for at in range(len(SPLITS)))
                totals = Counter(dict(zip(classes, cut.counts.sum(0).tolist(), strict=True)))
                listing.warnings += doubts(totals, "text")
            listing.warnings += cut.warnings()
        written = {s: write_text(*streams[s], folder, s, earlier) for s in SPLITS}
    if is_one_text:
        repeated = {s: int(written[s].sha256 == written["train"].sha256) for s in repeated}
    counts = {split: sum(each.pieces["ends"]) for split, each in written.items()}
    files = labels | {name: sums for each in written.values() for name, sums in each.files.items()}
    manifest = {
        "kind": "text",
        "classes": classes,
        "splits": counts,
        "is_one_text": is_one_text,
        "alphabet": spool.alphabet,
        "arrays": labels | {f"{s}-text": {"sha256": each.sha256} for s, each in written.items()},
        "pieces": {f"{split}-text": each.pieces for split, each in written.items()},
        "files": dict(sorted(files.items())),
    }
    warnings = [
        f"Duplicates: {count:,} of the {counts[split]:,} {split} texts also "
        f"{'stands' if count == 1 else 'stand'} in train, which inflates the scores."
        for split, count in repeated.items()
        if count
    ]
    origin = {
        "skipped": [each._asdict() for each in sorted(listing.skipped)],
        "also_in_train": repeated,
        "warnings": listing.warnings + warnings,
    }
    return Described(manifest, origin)


def _is_one_text(spool: Spool, listing: Listing) -> bool:
    """Whether each split that is given is one plain file."""
    splits = {each.split or "train" for each in listing.files}
    return spool.is_plain and not spool.labels and len(splits) == len(listing.files) == len(spool)


def _members(spool: Spool, cut: ByHash, split: int) -> _Stream:
    size = sum(int(entries["size"].sum()) for entries in cut.members(split))
    return _Stream(spool.selected(lambda entries: cut.splits(entries) == split), size)


def _cut_by_position(
    spool: Spool, listing: Listing, shares: Mapping[str, float]
) -> dict[str, _Stream]:
    spans, at = {}, 0
    for entry in next(spool.entries()):
        spans[SPLITS[entry["split"]]] = (at, at + int(entry["size"]) - len(END))
        at += int(entry["size"])
    missing = lacking(shares, set(spans))
    name = next(each.file.name for each in listing.files if each.split in (None, "train"))
    whole = spans["train"]
    count = sum(int(np.count_nonzero(starts)) for starts in _character_starts(spool, *whole))
    characters = by_position(count, missing, name)
    offsets = _offsets(spool, *whole, set(chain(*characters.values())))
    spans |= {split: (offsets[a], offsets[b]) for split, (a, b) in characters.items()}
    return {
        split: _Stream(chain(spool.blocks(start, stop), [END]), stop - start + len(END))
        for split, (start, stop) in spans.items()
    }


def _character_starts(spool: Spool, start: int, stop: int) -> Iterator[Any]:
    """For each block, which bytes begin a character: in UTF-8, all but 0x80 to 0xBF."""
    return (np.frombuffer(block, np.int8) >= -0x40 for block in spool.blocks(start, stop))


def _offsets(spool: Spool, start: int, stop: int, characters: set[int]) -> dict[int, int]:
    """The byte at which each of these characters of a text starts."""
    offsets, before = dict.fromkeys(characters, stop), 0
    for starts in _character_starts(spool, start, stop):
        count = int(np.count_nonzero(starts))
        for character in (each for each in characters if 0 <= each - before < count):
            offsets[character] = start + int(np.flatnonzero(starts)[character - before])
        start, before = start + len(starts), before + count
    return offsets


def _write_labels(cut: ByHash, split: int, folder: Path) -> tuple[str, Checksums]:
    path = folder / f"{SPLITS[split]}-labels.npy"
    with path.open("wb") as stream:
        stream.write(npy_header(np.dtype("<i4"), (int(cut.counts[split].sum()),)))
        stream.writelines(cut.labels(entries).tobytes() for entries in cut.members(split))
    return path.name, {kind: digest_of(path, kind) for kind in DIGESTS}
