"""`meshrun predict`: a label for each photo or text."""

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
from meshrun.runs.runner import Runner
from meshrun.runs.saved_model import SavedModel, open_saved_model
from meshrun.threads import prefetched
from meshrun.workflows.text_files import texts_in, warn_of_cut_short

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


def predict(
    model: str | Path,
    paths: str | Path | Iterable[str | Path] = (),
    *,
    texts: str | Iterable[str] = (),
    text_column: str | None = None,
    engine: str | None = None,
    python: str | None = None,
    workspace: Workspace | None = None,
) -> list[dict[str, Any]]:
    """Returns what `meshrun predict --json` prints: in the order given, and a folder's by name.

    A photo that was named must be readable. One that was only found in a folder is skipped.
    `texts` come after the texts of `paths`.
    """
    paths = [paths] if isinstance(paths, str | Path) else paths
    files, texts = list(map(str, paths)), [texts] if isinstance(texts, str) else list(texts)
    with open_saved_model(model, workspace) as trained:
        if not (classes := trained.classes):
            raise InputError(
                f"this model is a {trained.task.objective}, which has no labels to give. "
                "`meshrun evaluate` scores it, and `meshrun generate` runs a causal_lm."
            )
        if not trained.text and (texts or text_column):
            raise InputError("this model labels photos, and takes no text.")
        runner = trained.runner(engine, python)
        if trained.text:
            key, names = "text", [x for path in files for x in texts_in(path, text_column, trained)]
            rows = _of_texts(names := names + texts, trained, runner)
        else:
            key, (names, rows) = "path", _of_photos(files, trained, runner)
    return [
        {
            key: name,
            "label": classes[row.argmax()],
            "probabilities": dict(zip(classes, row.tolist(), strict=True)),
        }
        for name, row in zip(names, rows, strict=True)
    ]


def _of_texts(texts: list[str], trained: SavedModel, runner: Runner) -> NDArray[np.float32]:
    for at, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"text {at}, counted from 0, should be a string; got {text!r:.80}.")
    warn_of_cut_short(trained.cut_short(texts), len(texts), trained)
    return runner.probabilities_of_texts(texts)


def _of_photos(
    paths: list[str], trained: SavedModel, runner: Runner
) -> tuple[list[str], NDArray[np.float32]]:
    found = [each for path in paths for each in _files(path, trained.workspace)]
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

    return names, runner.probabilities(images())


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
