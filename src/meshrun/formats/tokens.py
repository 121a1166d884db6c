"""A data set as token ids, and the rows that training reads from it.

Each split has `SPLIT-ids.npy`. Unless that is one packed stream, `SPLIT-starts.npy` and
`SPLIT-lengths.npy` say where each row lies in it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.files import read_json
from meshrun.formats.text_task import PADDING

FORMAT = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True, eq=False)
class TokenRows:
    """Acts as an int32 array `[rows, width]`. Only the rows that are asked for are read."""

    ids: NDArray[Any]
    width: int
    starts: NDArray[np.int64] | None = None
    lengths: NDArray[np.int32] | None = None  # each row's real tokens. None when packed

    def __len__(self) -> int:
        if self.starts is None:
            return max(len(self.ids) - 1, 0) // (self.width - 1)
        return len(self.starts)

    def __getitem__(self, part: slice | NDArray[np.integer[Any]], /) -> NDArray[np.int32]:
        rows = np.arange(*part.indices(len(self))) if isinstance(part, slice) else part
        rows, columns = np.asarray(rows, np.int64)[..., None], np.arange(self.width)
        if rows.size and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"there are {len(self)} rows; got {rows.min()} to {rows.max()}")
        if self.starts is None or self.lengths is None:
            return np.asarray(self.ids[rows * (self.width - 1) + columns], np.int32)
        is_real = columns < self.lengths[rows]
        result = np.full(is_real.shape, PADDING, np.int32)
        result[is_real] = self.ids[(self.starts[rows] + columns)[is_real]]
        return result


@dataclass(frozen=True)
class Tokens:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Tokens":
        return cls(folder, read_json(folder / MANIFEST, FORMAT))

    @property
    def splits(self) -> list[str]:
        return list(self.manifest["splits"])

    def count(self, split: str) -> int:
        """Its tokens: with the special ones, and without those that were cut off."""
        return int(self.manifest["splits"][split]["count"])

    def text_bytes(self, split: str) -> int | None:
        """Of the text that those tokens stand for, in UTF-8. None if the data set is ids."""
        count: int | None = self.manifest["splits"][split]["text_bytes"]
        return count

    def cut_short(self, split: str) -> int:
        """How many texts were longer than a row."""
        return int(self.manifest["splits"][split]["cut_short"])

    def largest(self, split: str) -> int:
        """Its largest id; -1 if it has none."""
        return int(self.manifest["splits"][split]["largest"])

    def ids(self, split: str) -> NDArray[Any]:
        return self._array(split, "ids")

    def rows(self, split: str, context: int) -> TokenRows:
        if (width := self.manifest["width"]) is None:
            return TokenRows(self.ids(split), context + 1)
        if context != self.manifest["context"]:
            raise ValueError(f"these texts were cut for a context of {self.manifest['context']}")
        starts, lengths = (self._array(split, part) for part in ("starts", "lengths"))
        return TokenRows(self.ids(split), width, starts, lengths)

    def mean_length(self, split: str, context: int) -> float:
        """The tokens that a model is given in a row, without padding."""
        lengths = self.rows(split, context).lengths
        return float(context if lengths is None else np.minimum(lengths, context).mean())

    def per_byte(self, split: str) -> float | None:
        return self.count(split) / size if (size := self.text_bytes(split)) else None

    def _array(self, split: str, part: str) -> NDArray[Any]:
        return np.asarray(np.load(self.folder / f"{split}-{part}.npy", mmap_mode="r"))
