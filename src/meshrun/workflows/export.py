"""`meshrun export`: a folder that works without meshrun or MLflow."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from meshrun.config.workspace import Workspace
from meshrun.data.images import decoding
from meshrun.data.text import encoding
from meshrun.data.text.tokenizer import Tokenizer
from meshrun.errors import InputError
from meshrun.exports import manifest, modules
from meshrun.files import remove, write_json
from meshrun.formats.zipped import checked_members
from meshrun.models.torch.graph import stored
from meshrun.runs.saved_model import SavedModel, open_saved_model


def export(
    model: str | Path, out: str | Path, *, workspace: Workspace | None = None
) -> dict[str, Any]:
    """Write the model into a new or empty folder. Returns what `meshrun export --json` prints."""
    _check_unused(target := Path(out).absolute())
    with open_saved_model(model, workspace) as trained, _filling(target) as folder:
        _write(trained, folder)
        files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {"path": str(target), "files": sorted(path.as_posix() for path in files)}


def _write(trained: SavedModel, folder: Path) -> None:
    checked_members(trained.file)
    if trained.file.suffix == ".keras":
        document = manifest.of_keras_model(trained.card)
        shutil.copyfile(trained.file, folder / trained.file.name)
    else:
        file = stored.ModuleFile(trained.file)
        if file.description["version"] > stored.FORMAT:
            raise InputError(f"{trained.file} is in a newer format. Upgrade meshrun.")
        document = manifest.of_module(trained.card, file.description)
        modules.write(file, document, folder)
    if trained.code:
        for source in sorted(trained.code.rglob("*.py")):
            copy = folder / "code" / source.relative_to(trained.code)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
    if trained.tokenizer:
        Tokenizer.load(trained.tokenizer).save(folder)  # which refuses a damaged one
        shutil.copyfile(encoding.__file__, folder / "encoding.py")
    elif not trained.text:
        shutil.copyfile(decoding.__file__, folder / "decoding.py")
    write_json(folder / manifest.NAME, document)


def _check_unused(target: Path, draft: Path | None = None) -> None:
    remedy = "Name a new or an empty folder."
    nearest = next(path for path in (target, *target.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"--out: {nearest} is no folder. {remedy}")
    if nearest == target and (other := next((x for x in target.iterdir() if x != draft), None)):
        raise InputError(f"--out: {target} is not empty: it has {other.name}. {remedy}")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"--out: you may not write in {nearest}.")


@contextmanager
def _filling(target: Path) -> Iterator[Path]:
    """A folder whose contents become the target's if the block succeeds. Else nothing is left."""
    # A folder that exists is kept: it may be a mount point, or a shell's current one.
    exists, name = target.exists(), f".draft-{uuid.uuid4().hex[:8]}"
    draft = (target if exists else target.parent) / name
    with ExitStack() as undo:
        for parent in reversed([path for path in draft.parents if not path.exists()]):
            parent.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, parent)
        undo.callback(remove, draft)
        draft.mkdir()
        yield draft
        _check_unused(target, draft)
        if exists:
            for path in list(draft.iterdir()):
                undo.callback(remove, path.rename(target / path.name))
            draft.rmdir()
        else:
            draft.rename(target)
        undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
