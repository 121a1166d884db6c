"""Text that is tokenised already."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from meshrun.config.workspace import Workspace
from meshrun.data.images.examples import SPLITS
from meshrun.data.sources.text import Paths, TextSource
from meshrun.data.storage.file import File
from meshrun.data.storage.identities import identities
from meshrun.data.storage.places import place_of
from meshrun.data.text.ids import Ids
from meshrun.data.text.splitting import by_position, lacking
from meshrun.data.text.writing import Described
from meshrun.errors import InputError
from meshrun.files import json_sha256
from meshrun.formats.array_writing import Checksums, Rows, write_whole
from meshrun.formats.prepared import PreparedData, check_free
from meshrun.privacy import redact


class TokenIds(TextSource):
    path: Paths
    dtype: Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"] | None = None

    @property
    def may_change(self) -> bool:
        return True

    def signature(self, workspace: Workspace) -> str:
        return json_sha256(identities(list(self._files(workspace).values()), workspace))

    def write(self, workspace: Workspace, folder: Path, earlier: PreparedData | None) -> Described:
        signature = self.signature(workspace)
        with ExitStack() as stack:
            given = {split: self._open(f, stack) for split, f in self._files(workspace).items()}
            sources = {split: given.get(split, given["train"]) for split in SPLITS}
            spans = {split: (0, ids.count) for split, ids in sources.items()}
            train = given["train"]
            spans |= by_position(train.count, lacking(self.shares, set(given)), train.name)
            counts = {split: stop - start for split, (start, stop) in spans.items()}
            largest = {split: ids.largest(*spans[split]) for split, ids in sources.items()}
            # The same ids give the same files, whatever their type was.
            dtype = np.dtype("<u2" if max(largest.values()) < 2**16 else "<i4")
            needed = sum(counts.values()) * dtype.itemsize
            check_free(workspace.root, needed, "Make room, or use fewer tokens.")
            files = {
                f"{split}-ids.npy": _write(ids, *spans[split], dtype, folder / f"{split}-ids.npy")
                for split, ids in sources.items()
            }
        manifest = {"kind": "tokens", "classes": [], "splits": counts, "is_one_text": True}
        manifest |= {"largest_id": largest, "arrays": files, "files": dict(sorted(files.items()))}
        origin = {
            "signature": signature,
            "files": {split: ids.name for split, ids in sources.items()},
            "starts": {split: start for split, (start, _) in spans.items()},  # in those files
        }
        return Described(manifest, origin)

    def _files(self, workspace: Workspace) -> dict[str, File]:
        files = {}
        for split, path in (
            {"train": self.path} if isinstance(self.path, str) else self.path
        ).items():
            if not (file := (place := place_of(path, workspace)).as_file()):
                raise InputError(f"{place} is a folder. Name a file of ids, or one for each split.")
            files[split] = replace(file, name=redact(path))
        return files

    def _open(self, file: File, stack: ExitStack) -> Ids:
        try:
            return Ids.of(file.name, stack.enter_context(file.opened()), self.dtype)
        except OSError as error:
            raise InputError(f"cannot read {file.name}: {error.strerror}.") from None


def _write(ids: Ids, start: int, stop: int, dtype: np.dtype[Any], path: Path) -> Checksums:
    def read(rows: Any) -> Any:
        return ids.read(start + int(rows[0]), start + int(rows[-1]) + 1).astype(dtype)

    return write_whole(Rows((stop - start,), dtype, read), path)
