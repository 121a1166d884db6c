"""Write a source's examples as a prepared data set, a few at a time."""

import math
import shutil
from pathlib import Path

import numpy as np

from meshrun.data.prepared import FORMAT, MANIFEST, PreparedData, checksums, seal
from meshrun.data.sources.source import Examples, Source
from meshrun.errors import InputError
from meshrun.files import atomic, write_json
from meshrun.progress import size

_CHUNK_BYTES = 2**21


def write_prepared(source: Source, cache: Path, folder: Path) -> PreparedData:
    """The same source always gives the same bytes, so DVC's hash is the same through any door."""
    outline = source.outline()
    _check_room(folder, (outline.train + outline.test) * math.prod(outline.image_shape))
    splits = source.splits(cache)
    with atomic(folder) as draft:
        draft.mkdir()
        for name, examples in splits.items():
            _write_images(examples, outline.image_shape, draft / f"{name}-images.npy")
            np.save(draft / f"{name}-labels.npy", examples.labels.astype("<i4"))
        contents = {
            "version": FORMAT,
            "recipe": source.model_dump(),
            "classes": outline.classes,
            "image_shape": list(outline.image_shape),
            "splits": {name: len(examples.labels) for name, examples in splits.items()},
            "skipped": [],
            "files": {path.name: checksums(path) for path in sorted(draft.iterdir())},
        }
        write_json(draft / MANIFEST, seal(contents))
    return PreparedData.open(folder)


def _check_room(folder: Path, image_bytes: int) -> None:
    free = shutil.disk_usage(next(parent for parent in folder.parents if parent.exists())).free
    if 2 * image_bytes > free:
        raise InputError(
            f"{folder} needs {size(2 * image_bytes)} with its copy in DVC's cache, and the disk "
            f"has {size(free)} free. Make room, or use fewer or smaller images."
        )


def _write_images(examples: Examples, image_shape: tuple[int, ...], path: Path) -> None:
    count = len(examples.labels)
    step = max(1, _CHUNK_BYTES // math.prod(image_shape))
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, *image_shape)}
    with path.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        for start in range(0, count, step):
            stream.write(examples.images(np.arange(start, min(start + step, count))).tobytes())
