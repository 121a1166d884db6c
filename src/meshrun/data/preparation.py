"""Write a source's examples as a prepared data set, a few at a time."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from meshrun.config.workspace import Workspace
from meshrun.data.sources.source import Contents, Source
from meshrun.data.sources.text import TextSource
from meshrun.errors import InputError
from meshrun.files import atomic, sha256_of, write_json
from meshrun.formats.array_writing import Checksums, Rows, write_pieces, write_whole
from meshrun.formats.pieces import cut
from meshrun.formats.prepared import (
    FORMAT,
    MANIFEST,
    ORIGIN,
    ORIGIN_FORMAT,
    TEXT_FORMAT,
    PreparedData,
    checksums,
    seal,
)


def write_prepared(
    source: Source, workspace: Workspace, folder: Path, *, fresh: bool = False
) -> PreparedData:
    """The same source always gives the same bytes, and so the same hash in DVC."""
    earlier = None
    with suppress(InputError):
        earlier = None if fresh else PreparedData.open(folder)
    if isinstance(source, TextSource):
        with atomic(folder) as draft:
            draft.mkdir()
            described, origin = source.write(workspace, draft, earlier)
            manifest = {"version": TEXT_FORMAT, "recipe": source.recipe(), "image_shape": []}
            _write_documents(draft, manifest | described, origin)
        return PreparedData.open(folder)
    with source.contents(workspace, fresh) as contents, atomic(folder) as draft:
        draft.mkdir()
        manifest = {
            "version": FORMAT,
            "recipe": source.recipe(),
            "classes": contents.classes,
            "image_shape": list(contents.image_shape),
            "splits": {name: len(examples.labels) for name, examples in contents.splits.items()},
            "skipped": [],  # origin.json has them, because the fingerprint covers this
            **_write_arrays(contents, draft, earlier),
        }
        _write_documents(draft, manifest, contents.origin)
    return replace(PreparedData.open(folder), decoded=contents.decoded)


def _write_documents(folder: Path, manifest: dict[str, Any], origin: dict[str, Any] | None) -> None:
    if origin:
        write_json(folder / ORIGIN, {"version": ORIGIN_FORMAT, **origin})
        manifest = manifest | {"origin": sha256_of(folder / ORIGIN)}
    write_json(folder / MANIFEST, seal(manifest))


def _write_arrays(contents: Contents, folder: Path, earlier: PreparedData | None) -> dict[str, Any]:
    """A built-in source never changes, so nothing would be gained by cutting its images."""
    files: dict[str, Checksums] = {}
    arrays, pieces = {}, {}
    for split, examples in contents.splits.items():
        images, labels = f"{split}-images", folder / f"{split}-labels.npy"
        shape = (len(examples.labels), *contents.image_shape)
        rows, whole = Rows(shape, np.dtype(np.uint8), examples.images), f"{images}.npy"
        if contents.origin:
            pieces[images] = cut(contents.origin["contents"][split])
            written, arrays[whole] = write_pieces(rows, pieces[images], folder, images, earlier)
            files |= written
        else:
            files[whole] = arrays[whole] = write_whole(rows, folder / whole)
        np.save(labels, examples.labels.astype("<i4"))
        files[labels.name] = arrays[labels.name] = checksums([labels.read_bytes()])
    return {"arrays": arrays, "pieces": pieces, "files": dict(sorted(files.items()))}
