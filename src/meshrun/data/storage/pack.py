"""Many small files end to end in one, with an index. No name in it ever becomes a path."""

import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from meshrun.config.workspace import Workspace
from meshrun.data.storage.file import File
from meshrun.errors import InputError
from meshrun.files import atomic, read_json, write_json

_FORMAT = 1


@dataclass(frozen=True, slots=True)
class PackedFile(File):
    pack: Path
    offset: int

    @property
    def identity(self) -> str | None:
        return self.stamp

    def opened(self) -> IO[bytes]:
        with self.pack.open("rb") as stream:
            stream.seek(self.offset)
            return io.BytesIO(stream.read(self.size))


class PackWriter:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.entries: list[tuple[str, int, str, int]] = []

    def add(self, name: str, content: bytes) -> None:
        digest = hashlib.sha256(content).hexdigest()
        self.entries.append((name, len(content), digest, self._stream.tell()))
        self._stream.write(content)


@dataclass(frozen=True)
class Pack:
    folder: Path

    @classmethod
    def of(cls, origin: object, workspace: Workspace) -> "Pack":
        """One for each origin, so a new version of an archive replaces the last."""
        key = hashlib.sha256(json.dumps(origin).encode()).hexdigest()[:32]
        return cls(workspace.state("unpacked") / key)

    @contextmanager
    def writing(self, about: dict[str, Any]) -> Iterator[PackWriter]:
        """`about` may be added to until the block ends."""
        with atomic(self.folder) as draft:
            draft.mkdir()
            with (draft / "files").open("wb") as stream:
                yield (writer := PackWriter(stream))
            write_json(draft / "index.json", writer.entries)
            write_json(draft / "about.json", {"version": _FORMAT, **about})

    def about(self) -> dict[str, Any]:
        """Empty if there is no pack."""
        with suppress(InputError):
            return read_json(self.folder / "about.json", _FORMAT)
        return {}

    def files(self) -> list[File]:
        pack, entries = self.folder / "files", json.loads((self.folder / "index.json").read_bytes())
        return [PackedFile(name, size, digest, pack, at) for name, size, digest, at in entries]
