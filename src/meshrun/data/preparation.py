"""Write a source's examples as a prepared data set, a few at a time."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from meshrun.config.workspace import Workspace
from meshrun.data.prepared import FORMAT, MANIFEST, ORIGIN, PreparedData, checksums, seal
from meshrun.data.sources.source import Examples, Source
from meshrun.files import atomic, write_json

_CHUNK_BYTES = 2**21


def write_prepared(
    source: Source, workspace: Workspace, folder: Path, *, fresh: bool = False
) -> PreparedData:
    """The same source always gives the same bytes, so DVC's hash is the same through any door."""
    with source.contents(workspace, fresh) as contents, atomic(folder) as draft:
        draft.mkdir()
        for name, examples in contents.splits.items():
            _write_images(examples, contents.image_shape, draft / f"{name}-images.npy")
            np.save(draft / f"{name}-labels.npy", examples.labels.astype("<i4"))
        manifest = {
            "version": FORMAT,
            "recipe": source.recipe(),
            "classes": contents.classes,
            "image_shape": list(contents.image_shape),
            "splits": {name: len(examples.labels) for name, examples in contents.splits.items()},
            "skipped": [],  # origin.json has them, because the fingerprint covers this
            "files": {path.name: checksums(path) for path in sorted(draft.iterdir())},
        }
        write_json(draft / MANIFEST, seal(manifest))
        if contents.origin:
            write_json(draft / ORIGIN, {"version": FORMAT, **contents.origin})
    return replace(PreparedData.open(folder), decoded=contents.decoded)


def _write_images(examples: Examples, image_shape: tuple[int, ...], path: Path) -> None:
    count = len(examples.labels)
    step = max(1, _CHUNK_BYTES // math.prod(image_shape))
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, *image_shape)}
    with path.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        for start in range(0, count, step):
            stream.write(examples.images(np.arange(start, min(start + step, count))).tobytes())
