"""Which text a language model trained on, and which its data set held out."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.errors import InputError
from meshrun.files import atomic
from meshrun.formats.prepared import PreparedData
from meshrun.formats.zipped import write_npz
from meshrun.retraining import passages
from meshrun.retraining.passages import Hashes, among, distinct

FORMAT = 1
_HELD_OUT = ("validation", "test")


def size_of(data: PreparedData, split: str) -> int:
    """In bytes, or in ids."""
    return len(data.ids(split)) if data.kind == "tokens" else data.texts(split).nbytes


@dataclass(frozen=True)
class TextIndex:
    """Each array is sorted, and has no repeats. One long text has no documents."""

    unit: str  # byte, or token for `source: tokens`
    size: int
    spacing: int
    trained_documents: Hashes
    other_documents: Hashes
    trained_passages: Hashes
    other_passages: Hashes

    @classmethod
    def of(cls, data: PreparedData) -> "TextIndex":
        size = sum(size_of(data, split) for split in ("train", *_HELD_OUT))
        spacing = passages.spacing_for(size)

        def documents(*splits: str) -> Hashes:
            if data.is_one_text:
                return np.empty(0, np.uint64)
            return distinct(np.concatenate([data.texts(split).digests() for split in splits]))

        held_out = [passages.of_split(data, split, spacing) for split in _HELD_OUT]
        return cls(
            "token" if data.kind == "tokens" else "byte",
            size,
            spacing,
            documents("train"),
            documents(*_HELD_OUT),
            passages.of_split(data, "train", spacing),
            distinct(np.concatenate(held_out)),
        )

    @classmethod
    def from_arrays(cls, file: Mapping[str, NDArray[Any]], name: str) -> "TextIndex":
        keys = [field.name for field in fields(cls)]
        if file.keys() != {"version", *keys} or file["version"] > FORMAT:
            raise InputError(f"{name} is damaged, or in a newer format.")
        values: list[Any] = [file[key] if file[key].ndim else file[key].item() for key in keys]
        return cls(*values)

    def write(self, path: Path) -> None:
        arrays = {"version": FORMAT, **vars(self)}
        with atomic(path) as draft:
            write_npz(draft, ((key, np.asarray(value)) for key, value in arrays.items()))

    def documents(self) -> Hashes:
        return distinct(np.concatenate([self.trained_documents, self.other_documents]))

    def passages(self, spacing: int) -> Hashes:
        both = np.concatenate([self.trained_passages, self.other_passages])
        return distinct(passages.thinned(both, spacing))

    def changes(self, earlier: "TextIndex | None") -> dict[str, Any]:
        """Its size, and how it differs from `earlier`. The shares are estimates."""
        documents = self.documents()
        found: dict[str, Any] = {"unit": self.unit, "size": self.size}
        found["documents"] = len(documents) or None
        if earlier is None or earlier.unit != self.unit:
            return found
        found["size_before"] = earlier.size
        if len(documents) and len(before := earlier.documents()):
            shared = int(among(documents, before).sum())
            found |= {"added": len(documents) - shared, "removed": len(before) - shared}
        spacing = max(self.spacing, earlier.spacing)
        ours, theirs = self.passages(spacing), earlier.passages(spacing)
        if len(ours) and len(theirs):
            shared = int(among(ours, theirs).sum())
            found |= {"share_new": 1 - shared / len(ours), "share_gone": 1 - shared / len(theirs)}
        return found

    def repeats(self, other: "TextIndex", before: "TextIndex", growth: float) -> bool:
        """Whether it keeps most of the change from `before` to `other`, and adds little to it."""
        indexes = (self, other, before)
        spacing = max(each.spacing for each in indexes)
        ours, theirs, earlier = (
            distinct(np.concatenate([each.documents(), each.passages(spacing)])) for each in indexes
        )
        change = np.setxor1d(theirs, earlier, assume_unique=True)
        kept = int((among(change, ours) == among(change, theirs)).sum())
        return 2 * kept > len(change) and int((~among(ours, theirs)).sum()) < growth * len(theirs)
