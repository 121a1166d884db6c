"""Checkpoints, in one format for every engine and mesh: see docs/guides/checkpoints.md."""

import hashlib
import json
import math
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.errors import InputError
from meshrun.files import atomic, flush_to_disk, json_sha256, read_json, remove, sha256_of
from meshrun.formats.document import Document
from meshrun.lazy import Lazy, Part, shape_of

FORMAT = 1
KEPT = 3
_MANIFEST = "checkpoint.json"


class DamagedError(InputError):
    """A checkpoint is not as it was written."""


class Speed(Document):
    examples_per_second: float
    data_wait_share: float
    train_seconds: float


class Position(Document):
    """How far training has come: a checkpoint without its arrays. The defaults are step 0."""

    step: int = 0
    epoch: int = 1
    examples_of_epoch: int = 0
    sums: Sequence[float] = ()  # the steps since a validation, and each metric summed over them
    best: tuple[int, Mapping[str, float]] = (0, {})  # the best validation's number and scores
    speed: Speed | None = None


class Piece(NamedTuple):
    name: str
    full_shape: tuple[int, ...]  # of the array that it is cut from
    part: Part
    value: NDArray[Any]


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}"


def newest_first(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def discard(path: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint is never reported as damaged."""
    remove(aside := path.with_name(f".old-{path.name}"))
    remove(path.rename(aside))


def index_of(checkpoint: Path, host: int) -> Path:
    return checkpoint / f"shards-{host}.json"


def write_values(stream: IO[bytes], pieces: Iterable[Piece]) -> list[dict[str, Any]]:
    """It holds one piece at a time. Returns where each lies."""
    entries = []
    for name, full_shape, part, value in pieces:
        flat = np.ascontiguousarray(value, value.dtype.newbyteorder("<")).reshape(-1)
        entries.append(
            {
                "name": name,
                "dtype": flat.dtype.str,
                "whole": full_shape,
                "offset": [cut.start for cut in part],
                "shape": value.shape,
                "at": stream.tell(),
            }
        )
        stream.write(flat.data)
    stream.flush()
    return entries


def spooled(pieces: Iterable[Piece], folder: Path) -> list[Piece]:
    """Copies that lie in a file without a name, and so take no memory of the process's own."""
    with tempfile.TemporaryFile(dir=folder) as stream:
        if not (entries := write_values(stream, pieces)):
            return []
        mapped = np.memmap(stream, np.uint8, "r")
    return [
        Piece(
            each["name"],
            each["whole"],
            tuple(slice(at, at + n) for at, n in zip(each["offset"], each["shape"], strict=True)),
            np.ndarray(each["shape"], each["dtype"], mapped, each["at"]),
        )
        for each in entries
    ]


def begin_shards(draft: Path, host: int, pieces: Iterable[Piece]) -> Callable[[], None]:
    """Hand one host's part to the system. The function that it returns waits for the disk.

    The index comes last, and tells host 0 that the part is complete.
    """
    draft.mkdir(parents=True, exist_ok=True)
    index = index_of(draft, host)
    with ExitStack() as stack:
        stream = stack.enter_context(index.with_suffix(".bin").open("w+b"))
        entries, still_open = write_values(stream, pieces), stack.pop_all()

    def finish() -> None:
        with still_open:  # on NFS, closing waits for the server
            stream.seek(0)
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
            os.fsync(stream.fileno())
        with atomic(index) as file:
            file.write_text(json.dumps({"sha256": digest, "pieces": entries}))
            flush_to_disk(file)

    return finish


def commit(draft: Path, hosts: int, position: Position) -> None:
    """Make the draft a checkpoint, and only then drop the oldest."""
    indexes = [sha256_of(index_of(draft, host)) for host in range(hosts)]
    manifest = _sealed({"version": FORMAT, **position.to_json(), "indexes": indexes})
    (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2))
    flush_to_disk(draft / _MANIFEST)
    flush_to_disk(draft)
    flush_to_disk(draft.rename(path_of(draft.parent, position.step)).parent)
    for old in newest_first(draft.parent)[KEPT:]:
        discard(old)


def _sealed(manifest: Mapping[str, Any]) -> dict[str, Any]:
    contents = {key: value for key, value in manifest.items() if key != "sha256"}
    return contents | {"sha256": json_sha256(contents)}


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise DamagedError(f"{_MANIFEST} is missing or unreadable") from None
        if not isinstance(manifest, dict) or _sealed(manifest) != manifest:
            raise DamagedError(f"{_MANIFEST} has a wrong checksum")
        # A newer format is not damage, so it raises a different error.
        self.position = Position.from_json(read_json(path / _MANIFEST, FORMAT))
        self._files: dict[Path, str] = {}
        self._pieces: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for host, expected in enumerate(manifest["indexes"]):
            _check(file := index_of(path, host), expected)
            index = json.loads(file.read_bytes())
            self._files[file.with_suffix(".bin")] = index["sha256"]
            for entry in index["pieces"]:
                self._pieces[entry["name"]].append(entry | {"file": file.with_suffix(".bin")})

    def verify(self) -> None:
        for file, expected in self._files.items():
            _check(file, expected)

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def __getitem__(self, name: str) -> Lazy:
        if name not in self:
            raise InputError(f"{self.path} has no {name}: it is of another model or optimizer.")
        pieces = self._pieces[name]
        return Lazy(tuple(pieces[0]["whole"]), lambda part: _assembled(pieces, part))


def _check(file: Path, expected: str) -> None:
    if not file.is_file():
        raise DamagedError(f"{file.name} is missing")
    if sha256_of(file) != expected:
        raise DamagedError(f"{file.name} has a wrong checksum")


def _assembled(pieces: list[dict[str, Any]], part: Part) -> NDArray[Any]:
    """`part` of an array, however it was sharded. It reads only the pieces that overlap it."""
    result, filled = np.empty(shape_of(part), pieces[0]["dtype"]), 0
    for piece in pieces:
        common = tuple(
            slice(max(cut.start, start), min(cut.stop, start + length))
            for cut, start, length in zip(part, piece["offset"], piece["shape"], strict=True)
        )
        if all(length > 0 for length in shape_of(common)):
            count = math.prod(piece["shape"])
            stored = np.memmap(piece["file"], piece["dtype"], "r", piece["at"], count)
            source = stored.reshape(piece["shape"])[_moved(common, piece["offset"])]
            result[_moved(common, [cut.start for cut in part])] = source
            filled += math.prod(shape_of(common))
    if filled != result.size:
        raise DamagedError(f"{pieces[0]['file'].parent} lacks a part of {pieces[0]['name']}")
    return result


def _moved(part: Part, origin: list[int]) -> Part:
    return tuple(slice(c.start - at, c.stop - at) for c, at in zip(part, origin, strict=True))
