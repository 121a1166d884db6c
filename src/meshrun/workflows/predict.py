"""`meshrun predict`: a label for each photo."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.config.workspace import Workspace
from meshrun.data.images import photos
from meshrun.data.storage import files_at
from meshrun.data.storage.file import File, is_junk, legible
from meshrun.data.storage.identities import threads_for
from meshrun.data.storage.places import place_of
from meshrun.errors import InputError
from meshrun.privacy import redact
from meshrun.progress import log
from meshrun.runs.saved_model import open_saved_model
from meshrun.threads import prefetched

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


def predict(
    model: str | Path,
    paths: str | Path | Iterable[str | Path],
    *,
    engine: str | None = None,
    python: str | None = None,
    workspace: Workspace | None = None,
) -> list[dict[str, Any]]:
    """Returns what `meshrun predict --json` prints: in the order given, and a folder's by name.

    A file that was named must be readable. One that was only found in a folder is skipped.
    """
    paths = [paths] if isinstance(paths, str | Path) else paths
    with open_saved_model(model, workspace) as trained:
        runner = trained.runner(engine, python)
        found = [each for path in paths for each in _files(str(path), trained.workspace)]
        files, names = [file for file, _ in found], []

        def images() -> Iterator[NDArray[np.uint8]]:
            threads = threads_for(files)
            outcomes = prefetched(lambda f: photos.decode(f, trained.form), files, 8, threads)
            for (file, was_named), outcome in zip(found, outcomes, strict=True):
                if not isinstance(outcome, str):
                    names.append(file.name)
                    yield outcome.pixels
                elif was_named:
                    raise InputError(f"{file.name}: {outcome}.")
                else:
                    log.warning("Skipped %s: %s.", file.name, outcome)

        rows, classes = runner.probabilities(images()), trained.classes
    return [
        {
            "path": name,
            "label": classes[row.argmax()],
            "probabilities": dict(zip(classes, row.tolist(), strict=True)),
        }
        for name, row in zip(names, rows, strict=True)
    ]


def _files(path: str, workspace: Workspace) -> list[tuple[File, bool]]:
    """Each file, with whether the user named it, and it was not just found in a folder."""
    location = path if "://" in path else str(Path(path).absolute())
    shown = redact(path.encode(errors="surrogateescape").decode(errors="backslashreplace"))
    file = place_of(location, workspace).as_file()
    if file and not path.lower().endswith(_ARCHIVES):
        # A shell's `*` also matches files such as Thumbs.db, which do not count as named.
        return [(replace(file, name=shown), not is_junk(legible(Path(path).name)))]
    images, _ = photos.sort_out(files_at(location, workspace))
    if not images:
        raise InputError(f"{shown} has no images.")
    return [(replace(each, name=f"{shown.rstrip('/')}/{each.name}"), False) for each in images]
