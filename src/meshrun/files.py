"""Atomic writes, temporary folders, checksums, and JSON documents that carry a format version."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from meshrun.errors import InputError


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to build a file or folder under; it replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    token = uuid.uuid4().hex[:8]
    # The name ends as the real one does, because some writers choose their format by it.
    draft = path.with_name(f".draft-{token}-{path.name}")
    replaced = path.with_name(f".replaced-{token}-{path.name}")
    try:
        yield draft
        if draft.is_dir() and path.exists():
            path.rename(replaced)
        draft.replace(path)
    finally:
        remove(draft)
        remove(replaced)


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """A temporary folder. Those that killed processes have left beside it are removed."""
    parent.mkdir(exist_ok=True)
    for other in parent.iterdir():
        with suppress(OSError):  # it is in use, or has just gone
            if time.time() - other.stat().st_mtime > 60:  # a new one may not be locked yet
                with _locked(other):
                    remove(other)
    with tempfile.TemporaryDirectory(dir=parent) as name, _locked(Path(name)):
        yield Path(name)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with (folder / ".held").open("a") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def is_locked(path: Path) -> bool:
    """Whether a process holds the lock file at `path`. It is not created."""
    try:
        with path.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Share a file's storage where the file system can. Only for files never edited in place."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def flush_to_disk(path: Path) -> None:
    """fsync a file's contents, or a folder's entries, so that they survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def json_sha256(value: object) -> str:
    """Stored checksums and fingerprints depend on this hash, so it must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_json(path: Path, document: object) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Read a document that meshrun stored, in format `version` or an earlier one."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} is missing.") from None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    if not isinstance(document, Mapping) or not isinstance(document.get("version"), int):
        raise InputError(f"{path} is damaged: it has no format version.")
    if document["version"] > version:
        raise InputError(
            f"{path} has format {document['version']}, and this meshrun reads up to {version}. "
            "Upgrade meshrun."
        )
    return dict(document)
