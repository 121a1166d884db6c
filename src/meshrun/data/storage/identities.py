"""Tell whether files have changed, reading as few of them as possible."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

from meshrun.config.workspace import Workspace
from meshrun.data.cache import open_cache
from meshrun.data.storage.file import File
from meshrun.data.storage.remote import RemoteFile
from meshrun.threads import CORES, prefetched

T = TypeVar("T")
UNREADABLE = "unreadable: "  # prefix of an unreadable file's identity; the reason follows
_REMOTE_READERS = 16


def threads_for(files: Sequence[File]) -> int:
    return max(CORES, _REMOTE_READERS) if files and isinstance(files[0], RemoteFile) else CORES


def in_threads(look: Callable[[File], T], files: Sequence[File]) -> Iterator[T]:
    """Several files per task, because submitting a task costs as much as hashing a small photo."""
    batches = (files[start : start + 32] for start in range(0, len(files), 32))
    done = prefetched(lambda batch: list(map(look, batch)), batches, threads=threads_for(files))
    return chain.from_iterable(done)


def identities(files: Sequence[File], workspace: Workspace) -> list[str]:
    """A hash or version of each file's content. A file is read only if it has been touched."""
    with open_cache(workspace.state("checksums")) as cache:
        known = [file.identity or (cache.get(file.stamp or "") or b"").decode() for file in files]
        unknown = [at for at, identity in enumerate(known) if not identity]
        digests = in_threads(_digest, [files[at] for at in unknown])
        for at, known[at] in zip(unknown, digests, strict=True):
            if (stamp := files[at].stamp) and not known[at].startswith(UNREADABLE):
                cache[stamp] = known[at].encode()
    return known


def _digest(file: File) -> str:
    try:
        with file.opened() as stream:
            digest = hashlib.sha256()
            while chunk := stream.read(2**16):
                digest.update(chunk)
        return digest.hexdigest()
    except OSError as error:
        return f"{UNREADABLE}{error.strerror}"
